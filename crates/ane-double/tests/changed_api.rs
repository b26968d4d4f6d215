//! Apple's driver on a system whose private API has changed.

use anetrain_ane_double::changed_api;
use anetrain_ane_sys::ErrorKind;
use anetrain_ane_sys::apple::Options;

#[test]
fn a_missing_framework_is_named() {
    let options = Options { framework: "/nowhere/Engine".into(), ..changed_api() };
    let error = options.open().err().unwrap();
    assert_eq!(error.kind, ErrorKind::Unavailable);
    assert!(error.message.contains("/nowhere/Engine"), "{error}");
}

#[test]
fn a_missing_class_a_missing_method_and_a_changed_type_are_each_named_before_any_call() {
    let error = changed_api().open().err().unwrap();
    assert_eq!(error.kind, ErrorKind::Unavailable);
    for cause in [
        "the class _ANERequest is missing",
        "-[_ANEInMemoryModel modelAttributes] is missing",
        "-[_ANEInMemoryModel unloadWithQoS:error:] has other types",
    ] {
        assert!(error.message.contains(cause), "{error}");
    }

    let survey = changed_api().survey().unwrap();
    let unload = survey.selectors.iter().find(|it| it.name.contains("unload")).unwrap();
    assert!(!unload.usable && unload.encoding.as_ref().unwrap().contains('d'), "{unload:?}");
    assert!(survey.device.iter().all(|(name, _)| *name != "isVirtualMachine"));
}
