//! Replacing files and folders, and reading text however it was saved.

use std::fs;
use std::path::Path;

use anetrain_disk::{Error, Result, read_text, replace_file, replace_folder, write};

fn put(target: &Path, text: &str) -> Result<()> {
    replace_file(target, |output| output.put(text.as_bytes()))
}

fn entries(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let target = folder.path().join("file");
    put(&target, "old").unwrap();
    let failed = replace_file(&target, |output| {
        output.put(b"new")?;
        Err(Error::unfit(&target, "stopped"))
    });
    assert!(failed.is_err());
    assert_eq!((&*read_text(&target).unwrap(), entries(folder.path())), ("old", 1));
}

#[test]
fn a_folder_is_replaced_whole_and_what_a_killed_writer_left_is_cleared() {
    let folder = tempfile::tempdir().unwrap();
    let target = folder.path().join("model");
    for name in ["old", "new"] {
        fs::create_dir_all(folder.path().join(".model.partial/model/left")).unwrap();
        replace_folder(&target, |new| write(&new.join(name), name)).unwrap();
    }
    assert!(target.join("new").exists());
    assert_eq!((entries(&target), entries(folder.path())), (1, 1));
}

#[test]
fn a_file_never_takes_the_place_of_a_folder() {
    let folder = tempfile::tempdir().unwrap();
    let notes = folder.path().join("mine/notes");
    put(&notes, "keep").unwrap();
    assert!(put(&folder.path().join("mine"), "new").is_err());
    assert_eq!(read_text(&notes).unwrap(), "keep");
}

#[test]
fn a_second_writer_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let target = folder.path().join("file");
    let error = replace_file(&target, |_| put(&target, "second")).unwrap_err();
    assert!(error.to_string().contains("another process"), "{error}");
}

#[test]
fn text_loses_its_byte_order_mark_and_must_be_utf8() {
    let folder = tempfile::tempdir().unwrap();
    let read = |bytes: &[u8]| {
        let path = folder.path().join("text");
        write(&path, bytes).and_then(|()| read_text(&path)).map_err(|error| error.to_string())
    };
    assert_eq!(read("\u{FEFF}a\r\né".as_bytes()).unwrap(), "a\né");
    for other_encoding in [&b"caf\xE9"[..], b"o\0k\0"] {
        assert!(read(other_encoding).unwrap_err().contains("save it as UTF-8"));
    }
}
