//! OCI layouts and the archives of `docker save`.

use std::fs;

use serde_json::{Value, json};

use crate::fixture::{
    ARCHITECTURE, Blobs, Fixture, MANIFEST, Tar, assert_fails, compress, digest, image_config, pack,
};
use crate::inspect::Fs;

const SECRET: &str = "a secret that a later layer removes";

fn layers() -> [Vec<u8>; 2] {
    let lower = Tar::new()
        .file("secret", SECRET)
        .file("gone/a", "")
        .file("opaque/old", "")
        .file("opaque/sub/old", "")
        .file("merged/old", "")
        .file("was-directory/a", "")
        .file("was-file", "")
        .file("linked", "old")
        .hard_link("link", "linked")
        .directory("usr/lib")
        .symlink("lib", "usr/lib");
    let upper = Tar::new()
        .file(".wh.secret", "")
        .file(".wh.gone", "")
        .file("absent/.wh.a", "")
        .file("opaque/sub/new", "")
        .file("opaque/.wh..wh..opq", "")
        .file("opaque/later", "")
        .directory("merged")
        .file("merged/new", "")
        .file("merged/.wh.new", "")
        .file("was-directory", "file")
        .directory("was-file")
        .file("linked", "new")
        .file("lib/libc.so", "");
    [lower.end(), upper.end()]
}

fn assert_merged(image: calve_image::Image) {
    let config = &image.config;
    assert_eq!((config.env.join(" "), config.cmd.join(" ")), ("A=b".into(), "sh".into()));
    assert_eq!((&*config.working_dir, &*config.user, config.entrypoint.len()), ("/w", "u", 0));
    let fs = Fs::checked(&image);
    assert_eq!(fs.list("/").join(" "), "lib link linked merged opaque usr was-directory was-file");
    assert_eq!(fs.list("opaque"), ["later", "sub"]);
    assert_eq!(fs.list("opaque/sub"), ["new"]);
    assert_eq!(fs.list("merged"), ["new", "old"]);
    assert_eq!(fs.list("usr/lib"), ["libc.so"]);
    assert_eq!(
        [fs.read("link"), fs.read("linked"), fs.read("was-directory")].concat(),
        b"oldnewfile"
    );
    fs.assert_stat("was-file", &["directory"]);
    assert_eq!(memchr::memmem::find(&fs::read(&image.base).unwrap(), SECRET.as_bytes()), None);
}

#[test]
fn an_oci_layout_is_read_from_a_directory_or_an_archive() {
    let mut blobs = Blobs::default();
    let mut demanding = blobs.image(ARCHITECTURE, &[]);
    demanding["platform"]["variant"] = "v3".into();
    let platforms = [blobs.image("s390x", &[]), demanding, blobs.image(ARCHITECTURE, &layers())];
    let index = blobs.index(&platforms);
    let files = blobs.layout(&[index]);

    let fixture = Fixture::new();
    assert_merged(fixture.convert(&pack(&files).end()).unwrap());
    for (path, data) in &files {
        fixture.write(&format!("layout/{path}"), data);
    }
    assert_merged(fixture.rootfs("layout").unwrap());
}

#[test]
fn an_old_docker_archive_is_read() {
    let [lower, upper] = layers();
    let manifest = json!([{"Config": "c.json", "Layers": ["1/layer.tar", "2/layer.tar"]}]);
    let save = |upper_as_stored: &[u8]| {
        Tar::new()
            .symlink("1/layer.tar", "../0/layer.tar")
            .file("0/layer.tar", &lower)
            .file("2/layer.tar", upper_as_stored)
            .file("c.json", image_config(ARCHITECTURE, &layers()))
            .file("manifest.json", manifest.to_string())
            .end()
    };
    let fixture = Fixture::new();
    assert_merged(fixture.convert(&compress("gzip", &save(&upper))).unwrap());
    assert_fails!(fixture.convert(&save(&lower)), Invalid, "does not match its digest");
}

#[test]
fn a_new_docker_archive_is_read() {
    let mut blobs = Blobs::default();
    let image = blobs.image(ARCHITECTURE, &layers());
    let path = |bytes: &[u8]| format!("blobs/{}", digest(bytes).replace(':', "/"));
    let [lower, upper] = layers();
    let manifest = json!([{
        "Config": path(&image_config(ARCHITECTURE, &layers())),
        "Layers": [path(&lower), path(&compress("zstd", &upper))],
    }]);
    blobs.add("application/vnd.oci.image.layer.v1.tar", lower);
    let archive = pack(&blobs.layout(&[image])).file("manifest.json", manifest.to_string());
    assert_merged(Fixture::new().convert(&archive.end()).unwrap());
}

#[test]
fn a_docker_archive_of_several_platforms_gives_this_hosts() {
    let mut demanding: Value = serde_json::from_slice(&image_config(ARCHITECTURE, &[])).unwrap();
    demanding["variant"] = "v3".into();
    let [lower, upper] = layers();
    let save = |configs: &[&str]| {
        let entry = |config: &&str| json!({"Config": config, "Layers": if *config == "own" { vec!["1", "2"] } else { vec![] }});
        Tar::new()
            .file("1", &lower)
            .file("2", &upper)
            .file("own", image_config(ARCHITECTURE, &layers()))
            .file("other", image_config(ARCHITECTURE, &[]))
            .file("foreign", image_config("s390x", &[]))
            .file("demanding", demanding.to_string())
            .file("manifest.json", Value::from_iter(configs.iter().map(entry)).to_string())
            .end()
    };
    let fixture = Fixture::new();
    assert_merged(fixture.convert(&save(&["foreign", "demanding", "own", "own"])).unwrap());
    assert_fails!(fixture.convert(&save(&["foreign"])), NotFound, "linux/s390x");
    assert_fails!(fixture.convert(&save(&["own", "other"])), Invalid, "several images");
}

#[test]
fn a_file_of_zeros_is_refused_without_being_read() {
    let mut fixture = Fixture::new();
    fixture.options.max_unpacked_bytes = 1 << 20;
    fs::File::create(fixture.path("zeros")).unwrap().set_len(10 << 30).unwrap();
    assert_fails!(fixture.rootfs("zeros"), Invalid, "holds no files");
}

#[test]
fn unusable_layouts_are_refused() {
    let fixture = Fixture::new();
    let mut blobs = Blobs::default();
    let foreign = blobs.image("s390x", &[]);
    let mut unlabelled = foreign.clone();
    unlabelled["platform"].take();
    let mut named = [blobs.image(ARCHITECTURE, &[]), blobs.image(ARCHITECTURE, &layers())];
    for (image, name) in named.iter_mut().zip(["one", "two"]) {
        image["annotations"] = json!({"org.opencontainers.image.ref.name": name});
    }
    let escaping = json!({"digest": "sha256:../../../a", "size": 1});
    let huge = blobs.add("", vec![b' '; 5 << 20]);

    let convert = |blobs: &Blobs, top: &[_]| fixture.convert(&pack(&blobs.layout(top)).end());
    assert_fails!(convert(&blobs, &[foreign]), NotFound, "linux/s390x");
    assert_fails!(convert(&blobs, &[unlabelled]), NotFound, "linux/s390x");
    assert_fails!(convert(&blobs, &named), Invalid, "several images");
    assert_fails!(convert(&blobs, &[escaping]), Invalid, "digest");
    assert_fails!(convert(&blobs, &[huge]), TooLarge, "4 MiB");
    let upper = blobs.0.get_mut(&digest(&compress("zstd", &layers()[1]))).unwrap();
    upper.fill(0);
    assert_fails!(convert(&blobs, &named[1..]), Invalid, "does not match its digest");
}

#[test]
fn what_an_index_lists_beside_the_image_is_ignored() {
    let mut blobs = Blobs::default();
    let named = |mut entry: Value, name: &str| {
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": name});
        entry
    };
    let platforms = [
        named(blobs.image(ARCHITECTURE, &layers()), "names count only"),
        named(blobs.image(ARCHITECTURE, &[]), "in index.json"),
    ];
    let entries = [
        json!({"mediaType": "application/xml", "digest": "other+b64:A_-=", "size": 1}),
        json!({"mediaType": MANIFEST, "artifactType": "a/sbom", "digest": digest(b""), "size": 0}),
        blobs.index(&platforms),
    ];
    let entries =
        Vec::from_iter(entries.into_iter().zip(["a", "b", "c"]).map(|it| named(it.0, it.1)));
    let fixture = Fixture::new();
    assert_merged(fixture.convert(&pack(&blobs.layout(&entries)).end()).unwrap());
    assert_fails!(fixture.convert(&pack(&blobs.layout(&entries[..2])).end()), NotFound, "no image");
}

#[test]
fn what_the_specification_forbids_is_refused() {
    let (fixture, mut blobs) = (Fixture::new(), Blobs::default());
    let mut image = blobs.image(ARCHITECTURE, &layers());
    let intact: Value =
        serde_json::from_slice(&blobs.0[image["digest"].as_str().unwrap()]).unwrap();
    let config_type = intact["config"]["mediaType"].as_str().unwrap();
    let unknown_root = blobs.add(config_type, br#"{"rootfs": {"type": "other"}}"#.into());
    let nameless = blobs.add("", Tar::new().file("a/.wh.", "").end());
    for (field, value, words) in [
        ("/config/mediaType", json!("application/vnd.chart"), "artifact"),
        ("/config/size", json!(1), "in place of 1"),
        ("/config/size", json!("x".repeat(9999)), "xx\"..."),
        ("/layers/1/size", json!(1), "in place of 1"),
        ("/layers/1", nameless, "names nothing"),
        ("/config", unknown_root, "of type \"other\""),
        ("/manifests", json!([]), "also an index"),
    ] {
        let mut manifest = intact.clone();
        manifest["manifests"] = Value::Null;
        *manifest.pointer_mut(field).unwrap() = value;
        let top = [blobs.add(MANIFEST, manifest.to_string().into())];
        assert_fails!(fixture.convert(&pack(&blobs.layout(&top)).end()), Invalid, words);
    }
    image["size"] = 1.into();
    assert_fails!(fixture.convert(&pack(&blobs.layout(&[image])).end()), Invalid, "in place of 1");
}

#[test]
fn the_layers_and_the_indexes_have_limits() {
    let (mut fixture, mut blobs) = (Fixture::new(), Blobs::default());
    let mut top = blobs.image(ARCHITECTURE, &[]);
    (0..4).for_each(|_| top = blobs.index(std::slice::from_ref(&top)));
    assert_fails!(fixture.convert(&pack(&blobs.layout(&[top])).end()), TooLarge, "4 deep");

    // A skippable frame of zstd, which unpacks to nothing.
    let padding = [&b"\x50\x2a\x4d\x18\0\x10\0\0"[..], &[0; 4096]].concat();
    let (config, layer) = (blobs.add("", image_config(ARCHITECTURE, &[])), blobs.add("", padding));
    fixture.options.max_unpacked_bytes = 100_000;
    for (count, words) in [(1001, "1000 layers"), (30, "100000 bytes")] {
        let manifest = json!({"config": config, "layers": vec![&layer; count]});
        let mut blobs = Blobs(blobs.0.clone());
        let top = [blobs.add(MANIFEST, manifest.to_string().into())];
        for (path, data) in blobs.layout(&top) {
            fixture.write(&format!("{count}/{path}"), data);
        }
        assert_fails!(fixture.rootfs(&count.to_string()), TooLarge, words);
    }
}
