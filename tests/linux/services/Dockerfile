# Each stage's /check prints its service's answer. With an argument it succeeds once that is ready.
FROM scratch AS base
ADD root.tar /
COPY --chmod=755 <<'EOF' /check
#!/bin/bash -e
source "/checks/$SERVICE"
if [ "$1" ]; then ready; else answer; fi
EOF

COPY <<'postgres' <<'nginx' <<'node' <<'bubblewrap' <<'systemd' <<'podman' <<'chromium' /checks/
ready() { psql -c "create table notes as select 'saved' as note"; }
answer() { psql -qAtF' ' -c 'update notes set note = note returning note, 6 * 7'; }
postgres
ready() { curl -sf localhost; }
answer() { echo "$(ps -o user= -p "$(cat /tmp/nginx.pid)") $(ready | grep -om1 'Welcome.*!')"; }
nginx
ready() { curl -sf '[::1]:3000'; }
answer() { ready; }
node
ready() { answer; }
answer() {
  bwrap --unshare-all --ro-bind / / --proc /proc \
    sh -c 'grep -q eth0 /proc/net/dev || echo pid $$, no network'
}
bubblewrap
ready() { systemctl is-system-running --wait || { systemctl --failed; false; }; }
answer() {
  limit=$(systemd-run -qP -u limited -p MemoryMax=64M \
    cat /sys/fs/cgroup/system.slice/limited.service/memory.max)
  echo "$(cat /proc/1/comm) $(ready) $limit"
}
systemd
ready() { curl -sf --max-time 20 localhost:8080; }
answer() { ready; }
podman
open() {
  curl -sfX PUT "localhost:9222/json/new?data:text/html,<script>document.title=$1</script>" >/dev/null
  until curl -sf localhost:9222/json/list | grep -q "\"title\": \"$(($1))\""; do sleep 3; done
}
ready() { open '5*5'; }
answer() {
  open '6*7'
  status=/proc/$(pgrep -nf type=renderer)/status
  echo 42 "$(awk '/^Seccomp:/ && $2 == 2 {print "seccomp"}' "$status")" \
    "$(awk '/^NSpid:/ && NF > 2 {print "namespace"}' "$status")"
}
chromium

COPY <<'EOF' /srv/nginx.conf
pid /tmp/nginx.pid;
daemon off;
events {}
http {
  access_log off;
  server { listen 80; root /var/www/html; index index.nginx-debian.html; }
}
EOF
RUN chown -R www-data /var/lib/nginx && install -d -o postgres /run/postgresql \
 && useradd -m browser && systemctl disable nginx postgresql \
 && mkdir -p /srv/box/bin && cp /bin/busybox /srv/box/bin \
 && echo from a container >/srv/box/index.html

FROM base AS postgres
ENV SERVICE=postgres
USER postgres
STOPSIGNAL SIGINT
CMD ["pg_ctlcluster", "--foreground", "15", "main", "start"]

FROM base AS nginx
ENV SERVICE=nginx
USER www-data
CMD ["nginx", "-e", "stderr", "-c", "/srv/nginx.conf"]

FROM base AS node
ENV SERVICE=node
USER nobody
CMD ["node", "-e", \
     "http.createServer((_, reply) => reply.end(`hello from ${os.hostname()}`)).listen(3000, '::1')"]

FROM base AS bubblewrap
ENV SERVICE=bubblewrap
USER nobody

FROM base AS systemd
ENV SERVICE=systemd
CMD ["/sbin/init"]

FROM base AS podman
ENV SERVICE=podman
CMD tar -cC /srv/box . | podman import - box \
 && podman run -d --memory 64m -p 8080:80 box busybox httpd -fp 80

FROM base AS chromium
ENV SERVICE=chromium
USER browser
CMD ["chromium", "--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", \
     "--remote-debugging-port=9222", "--user-data-dir=/tmp/profile", "about:blank"]
