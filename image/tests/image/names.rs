//! Images by name: when a registry is asked, which layers are kept, and what removes them.

use std::io::Read;
use std::sync::{Arc, Mutex};

use calve_image::{Error, FileKind, Layered, Pull, Unpacked, read_archive};

use crate::fixture::{ARCHITECTURE, Blobs, Fixture, Tar, assert_fails, compress};
use crate::inspect::Fs;
use crate::mock::{Mock, reply};

/// A registry whose every name is the image that was published last.
struct Registry {
    mock: Mock,
    content: Arc<Mutex<Blobs>>,
}

impl Registry {
    fn start() -> Self {
        let content = Arc::new(Mutex::new(Blobs::default()));
        let served = content.clone();
        let mock = Mock::start(move |request| {
            match served.lock().unwrap().0.get(request.path.rsplit('/').next().unwrap()) {
                Some(bytes) => reply(200, "", bytes),
                None => reply(404, "", b""),
            }
        });
        Self { mock, content }
    }

    /// Publishes a layer that all images have, and one with the file `greeting`.
    fn publish(&self, greeting: &str) {
        let mut blobs = self.content.lock().unwrap();
        let layers =
            [Tar::new().file("base", "shared").end(), Tar::new().file("greeting", greeting).end()];
        let top = blobs.image(ARCHITECTURE, &layers);
        let manifest = blobs.0[top["digest"].as_str().unwrap()].clone();
        blobs.0.insert("latest".into(), manifest);
    }

    fn name(&self, repository: &str) -> String {
        format!("{}/{repository}", self.mock.address)
    }

    /// How many configurations and layers it has been asked for.
    fn downloads(&self) -> usize {
        self.mock.requests().iter().filter(|request| request.path.contains("/blobs/")).count()
    }
}

fn greeting(fixture: &Fixture, name: &str) -> String {
    String::from_utf8(Fs::checked(&fixture.pull(name).unwrap()).read("greeting")).unwrap()
}

fn count(fixture: &Fixture, file: &str) -> usize {
    fixture.cached_files().iter().filter(|name| *name == file).count()
}

fn names(fixture: &Fixture) -> Vec<String> {
    fixture.cache.images().into_iter().map(|image| image.name).collect()
}

fn prune(fixture: &Fixture) {
    for entry in fixture.cache.contents() {
        fixture.cache.remove_if_idle(&entry).unwrap();
    }
}

fn built(fixture: &Fixture, archive: Tar) -> Layered {
    let layer = fixture.cache.add_layer(&fixture.options, |out| {
        out.write_all(&archive.end()).unwrap();
        Ok::<_, Error>(())
    });
    Layered { layers: vec![layer.unwrap()], ..Layered::default() }
}

#[test]
fn a_tag_that_has_moved_is_followed_only_when_asked() {
    let (mut fixture, registry) = (Fixture::new(), Registry::start());
    let name = registry.name("app");
    registry.publish("one");
    fixture.options.pull = Pull::Never;
    assert_fails!(fixture.pull(&name), NotFound, "never");
    assert!(registry.mock.requests().is_empty());

    fixture.options.pull = Pull::Missing;
    assert_eq!(greeting(&fixture, &name), "one");
    registry.publish("two");
    assert_eq!(greeting(&fixture, &name), "one");
    fixture.options.pull = Pull::Always;
    assert_eq!(greeting(&fixture, &name), "two");
    fixture.options.pull = Pull::Never;
    assert_eq!(greeting(&fixture, &name), "two");
    assert_eq!([count(&fixture, "base.qcow2"), count(&fixture, "layer")], [1, 2]);
}

#[test]
fn a_shared_layer_is_downloaded_once_and_goes_with_its_last_image() {
    let (fixture, registry) = (Fixture::new(), Registry::start());
    let [first, second] = ["first:latest", "second:latest"].map(|name| registry.name(name));
    registry.publish("one");
    assert_eq!((greeting(&fixture, &first), registry.downloads()), ("one".into(), 3));
    registry.publish("two");
    assert_eq!((greeting(&fixture, &second), registry.downloads()), ("two".into(), 5));
    assert_eq!(names(&fixture), [second.clone(), first.clone()]);

    fixture.cache.remove_image(&first).unwrap();
    assert_fails!(fixture.cache.remove_image(&first), NotFound, "calve images");
    assert_eq!([count(&fixture, "base.qcow2"), count(&fixture, "layer")], [1, 2]);
    fixture.cache.remove_image(&fixture.cache.images()[0].id["sha256:".len()..][..12]).unwrap();
    assert_eq!(fixture.cached_files(), [""; 0]);
}

#[test]
fn pruning_takes_pulled_images_and_leaves_built_ones_which_no_registry_replaces() {
    let (fixture, registry) = (Fixture::new(), Registry::start());
    let [pulled, own] = ["pulled:latest", "own:latest"].map(|name| registry.name(name));
    registry.publish("theirs");
    fixture.cache.tag(&own, &built(&fixture, Tar::new().file("greeting", "mine"))).unwrap();
    assert_eq!([greeting(&fixture, &pulled), greeting(&fixture, &own)], ["theirs", "mine"]);

    prune(&fixture);
    assert_eq!([count(&fixture, "base.qcow2"), count(&fixture, "layer")], [0, 1]);
    assert_eq!(names(&fixture), [own.as_str()]);
    assert_eq!([greeting(&fixture, &pulled), greeting(&fixture, &own)], ["theirs", "mine"]);

    std::fs::remove_dir_all(fixture.path("cache/entries")).unwrap();
    assert_fails!(fixture.pull(&own), Invalid, "build it again");
}

#[test]
fn an_image_without_a_name_is_found_by_its_id_until_it_is_pruned_or_removed() {
    let fixture = Fixture::new();
    let held = fixture.cache.register(&built(&fixture, Tar::new().file("greeting", "a"))).unwrap();
    let id = held.id.clone();
    prune(&fixture);
    assert_eq!(greeting(&fixture, &id), "a");
    drop(held);
    prune(&fixture);
    assert_fails!(fixture.pull(&id), NotFound, "no image with that id");

    let id = fixture.cache.register(&built(&fixture, Tar::new().file("greeting", "b"))).unwrap().id;
    assert_eq!(greeting(&fixture, &id), "b");
    fixture.cache.remove_image(&id).unwrap();
    assert_eq!(fixture.cached_files(), [""; 0]);
}

#[test]
fn layers_and_archives_give_their_files_back() {
    let fixture = Fixture::new();
    let acl = b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x04\0\x07\0\0\0";
    let archive = || {
        let attributes = Tar::new().pax(&[("SCHILY.xattr.system.posix_acl_access", acl)]);
        attributes.file("d/a", "text").hard_link("d/b", "d/a").symlink("l", "d")
    };
    let mut files = Unpacked::new(&fixture.cache, &fixture.options).unwrap();
    files.extend_to(&built(&fixture, archive()).layers, &mut |_, _, _| {}).unwrap();
    let (info, number) = files.stat(b"d/b").unwrap();
    assert_eq!((&info.kind, number), (&FileKind::File(4), files.stat(b"/d/a").unwrap().1));
    assert_eq!(info.xattrs, [(b"system.posix_acl_access".into(), acl.into())]);
    assert_eq!(files.names(b""), [b"d", b"l"]);
    assert!(files.stat(b"l/a").is_none());
    assert_eq!(std::io::read_to_string(files.open(b"d/b").unwrap()).unwrap(), "text");

    let mut seen = String::new();
    let mut read = |bytes: &[u8]| {
        read_archive(&mut &bytes[..], &fixture.options, &mut |path, _, content: &mut dyn Read| {
            seen += &format!(" {}=", path.escape_ascii());
            content.read_to_string(&mut seen).map(drop)
        })
    };
    assert!(read(&compress("xz", &archive().end())).unwrap());
    assert!(!read(&compress("gzip", b"no archive")).unwrap());
    assert_eq!(seen, " d/a=text d/b= l=");
}
