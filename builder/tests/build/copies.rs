//! Where COPY and ADD put files, and with what owners and modes.

use crate::project::{Project, assert_mentions};

const FILES: &str = "mkdir -p d/sub d/empty; echo a >a.txt; echo b >b.txt; echo c >d/c.md
    echo e >d/sub/e.txt; echo h >d/.hidden; chmod 750 d/sub; chmod 4711 d/c.md; ln -s c.md d/link";

#[test]
fn files_and_directories_go_where_docker_documents() {
    let image = Project::new(FILES).build(
        "FROM scratch
        COPY a.txt /file/named
        COPY a.txt /into/
        COPY b.txt /into
        COPY d /contents
        WORKDIR /work
        WORKDIR here
        COPY *.txt ../a.txt .
        COPY d/s?b d/link rel/
        COPY --parents d/./sub/*.txt **/*.md a.txt /parents/
        COPY --exclude=*.txt --exclude=sub --exclude=[el]* * /excluded/",
    );
    assert_eq!(image.read("file/named"), "a\n");
    assert_eq!(image.list("into"), "a.txt b.txt");
    assert_eq!(image.list("contents"), ".hidden c.md empty/ link@ sub/e.txt");
    assert_eq!(image.list("work/here"), "a.txt b.txt rel/e.txt rel/link");
    assert_eq!(image.read("work/here/rel/link"), "c\n");
    assert_eq!(image.list("parents"), "a.txt d/c.md sub/e.txt");
    assert_eq!(image.list("excluded"), ".hidden c.md");
    let stats = ["contents", "contents/sub", "contents/c.md"].map(|path| image.stat(path));
    assert_eq!(stats, ["755 0:0", "750 0:0", "4711 0:0"]);
}

#[test]
fn parents_that_lead_nowhere_are_reported() {
    let project = Project::new(&format!("{FILES}; ln -s d/sub short"));
    let failure = project.failure("FROM scratch\nCOPY --parents /short/e.txt /");
    assert_mentions(&failure, &["line 2", "through a symlink", "d/sub"]);
    let image = project.build("FROM scratch\nCOPY --parents short/*.txt /");
    assert_eq!((&*image.list(""), &*image.warnings[0]), ("", "no file matches \"short/*.txt\""));
}

#[test]
fn owners_come_from_the_flags_the_user_or_the_stage_that_had_the_file() {
    let image = Project::new(&format!("{FILES}; ln d/c.md d/same")).build(
        "FROM scratch AS users
COPY <<passwd <<group /etc/
app:x:1000:100::/:/bin/sh
passwd
staff:x:50:
group
COPY --chown=app:staff --chmod=u=rwX,go=rX d /etc/made/d
COPY --chown=app --chmod=600 a.txt /named
COPY --chmod=777 d /above/open
COPY --chown=4000000000 a.txt /numbered
USER app
WORKDIR /etc/home
COPY a.txt .
FROM scratch
COPY --from=users / /
COPY --from=0 --chown=1:2 /etc/made/d/link /changed",
    );
    for (path, stat) in [
        ("etc", "755 0:0"),
        ("etc/made", "755 1000:50"),
        ("etc/made/d/sub", "755 1000:50"),
        ("etc/made/d/sub/e.txt", "644 1000:50"),
        ("etc/made/d/link", "777 1000:50"),
        ("above", "755 0:0"),
        ("above/open", "777 0:0"),
        ("named", "600 1000:1000"),
        ("numbered", "644 4000000000:4000000000"),
        ("etc/home", "755 1000:100"),
        ("etc/home/a.txt", "644 0:0"),
        ("changed", "755 1:2"),
    ] {
        assert_eq!(image.stat(path), stat, "{path}");
    }
    let inode = |name| image.files.stat(format!("etc/made/d/{name}").as_bytes()).unwrap().1;
    assert_eq!(inode("c.md"), inode("same"));
}

#[test]
fn add_unpacks_an_archive_by_its_content_and_copy_does_not() {
    let project = Project::new(&format!(
        r"{FILES}; ln d/c.md d/same; truncate -s 100K d/sparse; echo end >>d/sparse
        tar -cS --owner=7 --group=8 -f plain -C d .; gzip <plain >gz; xz -1 <plain >xz
        zstd -q <plain >zst; busybox bzip2 <plain >bz2; gzip <a.txt >fake.tar.gz; echo BZh >BZh
        tar -cPf escape --transform 's,^,../../tmp/,' a.txt; head -c 2000 plain >cut
        mkdir -p root/tmp; chmod 1777 root/tmp"
    ));
    let image = project.build(
        "FROM scratch
        ADD plain /plain
        ADD gz /gz/
        ADD xz /xz
        ADD zst /zst
        ADD --chown=1:2 bz2 /bz2
        ADD fake.tar.gz BZh /other/
        ADD --unpack=false xz /other/
        COPY gz /other/
        COPY root /within
        ADD escape /within",
    );
    for directory in ["plain", "gz", "xz", "zst", "bz2"] {
        assert_eq!(image.list(directory), ".hidden c.md empty/ link@ same sparse sub/e.txt");
        assert_eq!(image.read(&format!("{directory}/same")), "c\n");
        assert_eq!(image.read(&format!("{directory}/sparse")), "\0".repeat(100 << 10) + "end\n");
    }
    assert_eq!([image.stat("xz/c.md"), image.stat("bz2/sub")], ["4711 7:8", "750 1:2"]);
    assert_eq!(image.list("other"), "BZh fake.tar.gz gz xz");
    assert_eq!([image.list("within"), image.stat("within/tmp")], ["tmp/a.txt", "1777 0:0"]);
    assert_mentions(&project.failure("FROM scratch\nADD cut /"), &["line 2", "ends too soon"]);
}

#[test]
fn symlinks_lead_within_the_image_and_never_out_of_the_context() {
    let project = Project::new(
        "echo secret >../outside; ln -s ../outside up; ln -s $PWD/.. top; ln -s loop loop
        mkdir -p root/usr/bin more/bin; ln -s /usr/bin root/bin; echo a >a; echo b >more/bin/b
        ln -s /a absolute; ln -s .. hidden; printf 'hidden\\n!hidden/outside' >.dockerignore",
    );
    let image = project.build("FROM scratch\nCOPY root /\nCOPY absolute /bin\nCOPY more /");
    assert_eq!(image.list(""), "bin@ usr/bin/absolute usr/bin/b");
    for source in ["up", "top/outside", "../outside", "hidden/outside"] {
        let refusal = project.refusal(&format!("FROM scratch\nCOPY a /\nCOPY {source} /"));
        assert_mentions(&refusal, &["line 3", "is not in the context"]);
    }
    assert_mentions(&project.refusal("FROM scratch\nCOPY loop /"), &["symbolic links"]);
    project.sh("rm loop");
    let image = project.build("FROM scratch\nCOPY */outside /");
    assert_eq!((&*image.list(""), &*image.warnings[0]), ("", "no file matches \"*/outside\""));
}

#[test]
fn the_ignore_file_hides_files_and_that_of_the_dockerfile_comes_first() {
    let project = Project::new(&format!(
        r"{FILES}; printf '\357\273\277d\r\n# a.txt\r\n!**/e.txt\r\n.docker*\r\nb.*\r\n*file*' >.dockerignore
        printf 'FROM scratch\nCOPY . /' >Dockerfile; mkdir app.snap; touch app.snap/state"
    ));
    let build = || calve_builder::Build::new(project.context()).home(project.home());
    let image = project.run(build().output(project.context().join("app.snap"))).unwrap();
    assert_eq!([image.list(""), image.stat("d/sub")], ["a.txt d/sub/e.txt", "750 0:0"]);
    assert_mentions(&project.refusal("FROM scratch\nCOPY b.txt /"), &[".dockerignore"]);

    project.sh(r"printf '*\n!b.txt' >Dockerfile.dockerignore");
    assert_eq!(project.run(build()).unwrap().list(""), "b.txt");
    project.sh(r"printf '\n[' >.dockerignore");
    assert_mentions(&project.refusal("FROM scratch"), &[".dockerignore, line 2", "malformed"]);
}

#[test]
fn a_copy_that_would_lose_a_file_fails() {
    let project = Project::new(&format!("{FILES}; mkdir x y; touch x/sub y/.wh.a.txt"));
    for (steps, words) in [
        ("COPY *.txt /one", "must end with /"),
        ("COPY d /\nCOPY x /", "copy \"x/sub\" to \"/sub\": is a directory"),
        ("COPY x /\nCOPY d /", "not a directory"),
        ("COPY y /", "begins with .wh."),
        ("COPY --chown=nobody a.txt /", "no \"nobody\" in /etc/passwd"),
        ("FROM scratch\nCOPY --from=0 a.txt /", "is not in that stage"),
    ] {
        assert_mentions(&project.failure(&format!("FROM scratch\n{steps}")), &[words]);
    }
}
