//! Which steps a rebuild runs again.

use calve_sandbox::CacheKind;

use crate::project::Project;

const DOCKERFILE: &str = "FROM scratch AS parts
    COPY kept other /
    FROM scratch
    COPY a /
    COPY --from=parts kept /
    COPY d /d";

#[test]
fn a_rebuild_starts_at_the_first_step_whose_files_differ() {
    let project = Project::new(
        "mkdir d; echo 1 | tee a kept other d/file >d/x.log; echo '**/*.log' >.dockerignore",
    );
    let first = project.build(DOCKERFILE);
    assert_eq!(first.steps.len(), 4);
    for (change, steps) in [
        ("true", ""),
        ("touch -d @1 a d/file; cp kept new; mv new kept; echo 2 >d/x.log", ""),
        ("echo 2 >other", "COPY kept other /"),
        ("cp -p d/file old; echo 2 >d/file; touch -r old d/file", "COPY d /d"),
        ("chmod +x d/file", "COPY d /d"),
        ("mv d/file d/renamed", "COPY d /d"),
        ("echo 2 >a", "COPY a /, COPY --from=parts kept /, COPY d /d"),
        ("echo 1 >a; rm d/renamed; cp old d/file", ""),
    ] {
        project.sh(change);
        let image = project.build(DOCKERFILE);
        assert_eq!(image.steps.join(", "), steps, "{change}");
        assert!(!steps.is_empty() || image.id == first.id, "{change}");
    }
    assert_eq!(project.run(project.describe(DOCKERFILE).without_cache()).unwrap().steps.len(), 4);
}

#[test]
fn a_name_keeps_only_its_latest_image_which_outlasts_pruning_and_a_failed_build() {
    let (project, dockerfile) = (Project::new(""), "FROM scratch\nCOPY a /");
    let home = project.home();
    for content in 0..3 {
        project.sh(&format!("echo {content} >a"));
        project.run(project.describe(dockerfile).tag("app")).unwrap();
    }
    let entries = home.cached(CacheKind::Images).unwrap();
    assert_eq!(entries.iter().filter(|entry| entry.path.join("base.qcow2").exists()).count(), 1);
    assert!(project.run(project.describe("FROM app\nWORKDIR /a").tag("app")).is_err());
    home.prune(CacheKind::Images, |_| true).unwrap();
    assert_eq!(project.build("FROM app").read("a"), "2\n");

    home.remove_image("app").unwrap();
    home.prune(CacheKind::Images, |_| true).unwrap();
    assert!(home.cached(CacheKind::Images).unwrap().is_empty());
    assert_eq!(project.build(dockerfile).steps, ["COPY a /"]);
}

#[test]
fn builds_of_one_context_can_run_at_once() {
    let project = Project::new("mkdir d; echo 1 | tee a kept other >d/file");
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                project.describe(DOCKERFILE).tag("app").run(&mut |_| {}).unwrap();
            });
        }
    });
    assert_eq!(project.build("FROM app").list(""), "a d/file kept");
}
