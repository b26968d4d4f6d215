//! What enters the cache, and what is taken from one that other clients filled.

use std::fs;

use serde_json::json;

use super::{CACHED, EVAL, PLAN, assert_says, downloads, published};
use crate::mock_hub::{Hub, Reply};
use crate::project::Project;

const TEMPLATE: &str = "chat_template.jinja";
const PAGE: &str = "<html>Please log in to use this network</html>";

/// The blobs that are not a file of the published model.
fn strange_blobs(project: &Project) -> usize {
    let contents = |folder: &str| -> Vec<Vec<u8>> {
        let entries = project.path(folder).read_dir().unwrap();
        entries.map(|entry| fs::read(entry.unwrap().path()).unwrap()).collect()
    };
    let files = contents("run/model");
    contents(&format!("{CACHED}/blobs")).iter().filter(|blob| !files.contains(blob)).count()
}

/// Leaves the cache as a client that records no absences and no lists would have.
fn forget_records(project: &Project) {
    for records in [".no_exist", "anetrain"] {
        fs::remove_dir_all(project.path(&format!("{CACHED}/{records}"))).unwrap();
    }
}

#[test]
fn bytes_that_are_not_the_files_never_enter_the_cache() {
    type Damage = fn(&mut Reply);
    let damages: [(Damage, &str); 4] = [
        (|reply| reply.body[9] ^= 1, "hash"),
        (|reply| *reply = Reply::new(200).with_body(PAGE), "size"),
        (|reply| *reply = Reply::new(200).with_body(&reply.body[..20]), "size"),
        (|reply| *reply = Reply::new(200).with_body(reply.body.repeat(2)), "size"),
    ];
    let (project, hub, snapshot) = published();
    // The first has Git's hash, and the second a SHA-256.
    for file in ["config.json", "model.safetensors"] {
        for (damage, cause) in damages {
            hub.tamper(move |request, reply| {
                if request.is("GET", file) && reply.status == 200 {
                    damage(reply);
                }
            });
            assert_says(&hub.run(&project, EVAL, 1).0, &[file, cause]);
            assert!(!project.path(&format!("{snapshot}/{file}")).exists());
            assert_eq!(strange_blobs(&project), 0);
        }
    }
    hub.tamper(|_, _| ());
    hub.run(&project, EVAL, 0);
}

#[test]
fn a_download_that_keeps_breaking_goes_on_from_where_it_stopped() {
    let (project, hub, snapshot) = published();
    hub.tamper(|request, reply| {
        if request.is("GET", ".safetensors") {
            reply.body.truncate(4000);
        }
    });
    hub.run(&project, EVAL, 0);
    let weights = project.read("run/model/model.safetensors");
    assert_eq!(project.read(&format!("{snapshot}/model.safetensors")), weights);
    assert_eq!(hub.storage.take_requests().len(), weights.len().div_ceil(4000));
}

#[test]
fn damage_that_an_earlier_download_left_is_replaced() {
    let (project, hub, snapshot) = published();
    hub.run(&project, EVAL, 0);
    let link = project.path(&format!("{snapshot}/model.safetensors"));
    let (blob, weights) = (link.canonicalize().unwrap(), fs::read(&link).unwrap());
    for leftover in [blob.clone(), blob.with_added_extension("partial")] {
        fs::remove_file(&blob).unwrap();
        fs::remove_file(&link).unwrap();
        fs::write(leftover, PAGE).unwrap();
        hub.run(&project, EVAL, 0);
        assert_eq!(fs::read(&link).unwrap(), weights);
    }
}

#[test]
fn a_mirror_with_no_hashes_and_no_lists_serves_files_but_no_web_pages() {
    let (project, hub, _) = published();
    for (shows_page, status) in [(true, 1), (false, 0)] {
        hub.tamper(move |request, reply| {
            if request.path.starts_with("/api/") {
                *reply = Reply::new(403);
            } else if request.method == "HEAD" && reply.status == 200 {
                reply.headers.insert("ETag", format!("W/\"{}\"", reply.body.len()));
                reply.headers.remove("Content-Length");
            } else if request.method == "GET" && shows_page {
                *reply = Reply::new(200).with("Content-Type", "text/html").with_body(PAGE);
            }
        });
        let (stderr, _) = hub.run(&project, EVAL, status);
        assert_eq!(stderr.contains("web page"), shows_page, "{stderr}");
        assert_eq!(strange_blobs(&project), 0);
    }
}

#[test]
fn a_snapshot_that_lacks_only_its_template_gets_it_from_the_same_commit() {
    let (project, hub, snapshot) = published();
    hub.run(&project, EVAL, 0);
    forget_records(&project);
    project.write(&format!("run/model/{TEMPLATE}"), "{{ messages }}");
    project.says(EVAL, 0, &["no chat template", "online"]);

    project.write("newer/config.json", project.read("config.json"));
    hub.add_model("owner/small", project.path("newer"));
    let (stderr, requests) = hub.run(&project, EVAL, 0);
    assert_eq!(downloads(&requests), [TEMPLATE]);
    assert!(!stderr.contains("template"), "{stderr}");
    assert_eq!(project.read(&format!("{snapshot}/{TEMPLATE}")), b"{{ messages }}");
    assert!(hub.run(&project, EVAL, 0).1.is_empty());
}

#[test]
fn a_cache_without_records_serves_while_the_hub_does_not() {
    let (project, hub, _) = published();
    hub.run(&project, EVAL, 0);
    let expected = project.result(EVAL);
    assert!(!project.says(EVAL, 0, &[]).contains("template"));
    forget_records(&project);
    assert_eq!(project.result(EVAL), expected);
    for answer in [Reply::new(401), Reply::new(200).with_body(PAGE)] {
        hub.tamper(move |_, reply| *reply = answer.clone());
        assert_says(&hub.run(&project, EVAL, 0).0, &["no chat template"]);
    }
}

#[test]
fn the_list_of_files_that_huggingface_hub_stores_tells_whether_a_snapshot_is_whole() {
    let (project, hub, snapshot) = published();
    hub.run(&project, EVAL, 0);
    forget_records(&project);
    let tree = snapshot.replace("snapshots", "trees") + ".json";
    let mut files = json!({ "config.json": { "size": 1 }, "tokenizer.json": { "size": 1 } });
    project.write(&tree, json!({ "format_version": 1, "files": files }).to_string());
    assert!(hub.run(&project, EVAL, 0).1.is_empty());

    files[TEMPLATE] = json!({ "size": 14 });
    project.write(&format!("run/model/{TEMPLATE}"), "{{ messages }}");
    project.write(&tree, json!({ "format_version": 1, "files": files }).to_string());
    assert_eq!(downloads(&hub.run(&project, EVAL, 0).1), [TEMPLATE]);
}

#[test]
fn a_cache_that_cannot_be_written_is_not_blamed_on_the_connection() {
    let (project, hub) = (Project::new(), Hub::start());
    project.write("cache", "a file where the folder should be");
    hub.add_model("owner/small", project.path(""));
    let (stderr, _) = hub.run(&project, PLAN, 1);
    assert!(stderr.contains("HF_HUB_CACHE") && !stderr.contains("connection"), "{stderr}");
}
