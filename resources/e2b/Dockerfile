# A template for `calve serve` with IPython, pandas and matplotlib. See docs/guides/e2b.md.
ARG BASE=python:3.13-slim
FROM $BASE

# The SDKs' checks for a template's readiness use curl, ss and pgrep.
RUN apt-get update \
 && apt-get install -y --no-install-recommends curl git iproute2 procps sudo \
 && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir ipython matplotlib pandas

# With the account in the image, no sandbox has to be given it when it starts.
RUN useradd --create-home --shell /bin/bash user \
 && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user

# Run before the snapshot, this leaves the libraries in the guest's RAM, which all sandboxes share.
# It also builds matplotlib's list of fonts.
COPY --chmod=755 <<EOF /usr/local/bin/warm-up
#!/usr/bin/env python3
import IPython, matplotlib.pyplot, pandas
EOF
CMD []
