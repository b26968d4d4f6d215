//! Apple's driver against the double. Every test also checks that nothing leaked.

use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anetrain_ane_double::{count, known_api, with_fault};
use anetrain_ane_sys::apple::Options;
use anetrain_ane_sys::{
    Chip, Driver, DriverError, Element, ErrorKind, MemorySurface, Port, Surface,
};
use serde_json::{Value, json};

/// Runs one test at a time, as the double's counts and faults are global.
fn check(test: impl FnOnce(&dyn Driver)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let held = || (count(c"objects"), count(c"programs"), staging_folders());
    let before = held();
    test(&*known_api().open().unwrap());
    assert_eq!(held(), before, "objects, loaded programs and staging folders");
}

/// GNUstep keeps its temporary folder one level under the system's.
fn staging_folders() -> Vec<PathBuf> {
    let entries = |folder: PathBuf| folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let roots = entries(std::env::temp_dir()).filter(|path| path.join("anetrain.lock").exists());
    roots.flat_map(entries).filter(|path| path.join("model.mil").exists()).collect()
}

fn layout(symbol: &str, channels: usize) -> Value {
    json!({
        "Symbol": symbol, "Type": "Float16", "Batches": 1, "Channels": channels, "Depth": 1,
        "Height": 2, "Width": 5, "Interleave": 1,
        "RowStride": 128, "PlaneStride": 256, "BatchStride": 256 * channels,
    })
}

/// Two inputs and two outputs, whose layouts are listed out of order. `name` keeps it out of the
/// cache entries of other tests.
fn program(name: &str) -> Value {
    json!({
        "name": name,
        "attributes": {
            "ANEFModelDescription": {
                "kANEFModelInputSymbolsArrayKey": ["in000", "in001"],
                "kANEFModelOutputSymbolsArrayKey": ["out000@output", "out001@output"],
            },
            "NetworkStatusList": [{
                "LiveInputList": [layout("in001", 100), layout("in000", 3)],
                "LiveOutputList": [layout("out001@output", 100), layout("out000@output", 3)],
            }],
        },
    })
}

fn failing(name: &str, stage: &str, failures: Value) -> String {
    let mut script = program(name);
    script[stage] = failures;
    script.to_string()
}

fn failure(code: i32, text: &str) -> Value {
    json!({"domain": "com.apple.appleneuralengine", "code": code, "text": text})
}

fn surfaces(driver: &dyn Driver, fills: [u8; 2]) -> [Arc<dyn Surface>; 2] {
    fills.map(|fill| {
        let surface = driver.surface(25_600).unwrap();
        surface.write(&mut |bytes| bytes.fill(fill)).unwrap();
        surface
    })
}

/// The one value that fills a surface.
fn fill_of(surface: &Arc<dyn Surface>) -> u8 {
    let mut contents = Vec::new();
    surface.read(&mut |bytes| contents = bytes.to_vec()).unwrap();
    assert!(contents.iter().all(|&byte| byte == contents[0]));
    contents[0]
}

fn run(driver: &dyn Driver, text: &str, blob: Option<&[u8]>) -> Result<[u8; 2], DriverError> {
    let outputs = surfaces(driver, [0, 0]);
    // The request outlives the model and the inputs, so it must keep them.
    let mut request = driver.load(text, blob)?.bind(&surfaces(driver, [10, 20]), &outputs)?;
    request.evaluate()?;
    Ok(outputs.each_ref().map(fill_of))
}

#[track_caller]
fn assert_fails<T>(result: Result<T, DriverError>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("a failure");
    assert!(error.kind == kind && error.message.contains(words), "{error:?}");
}

fn compiles_in(work: impl FnOnce()) -> i64 {
    let before = count(c"compiles");
    work();
    count(c"compiles") - before
}

#[test]
fn programs_run_with_and_without_weights_more_often_than_the_engine_has_slots() {
    check(|driver| {
        assert_eq!(run(driver, &program("plain").to_string(), None), Ok([10, 20]));
        for addend in 0..150 {
            let sums = run(driver, &program("weights").to_string(), Some(&[addend, 1]));
            assert_eq!(sums, Ok([10 + addend, 20 + addend]));
        }
    });
}

#[test]
fn the_chip_and_every_selector_are_reported() {
    check(|driver| {
        let info = driver.info();
        assert!(info.chip == Chip::M2 && info.os.ends_with("(24G84)") && !info.simulated);
        let survey = known_api().survey().unwrap();
        let unusable = survey.selectors.iter().filter(|it| !it.usable).map(|it| &it.name);
        assert!(unusable.eq(["+[_ANEDeviceInfo aneArchitectureType]"]));
        let wrap = survey.selectors.iter().find(|it| it.name.contains("objectWithIO")).unwrap();
        assert!(wrap.encoding.as_ref().unwrap().contains("^{__IOSurface="), "{wrap:?}");
        assert!(survey.device.contains(&("numANECores", "16".into())));
    });
}

#[test]
fn a_virtual_machine_and_a_mac_with_no_engine_are_unavailable() {
    check(|_| {
        let open = || known_api().open();
        assert_fails(with_fault(c"virtual", open), ErrorKind::Unavailable, "virtual machine");
        assert_fails(with_fault(c"no_engine", open), ErrorKind::Unavailable, "no Neural Engine");
    });
}

#[test]
fn ports_take_their_order_from_the_symbols_and_their_strides_from_the_layouts() {
    check(|driver| {
        let port = |name: &str, channels| Port {
            name: name.into(),
            element: Element::F16,
            shape: [1, channels, 2, 5],
            strides: [256 * channels, 256, 128],
        };
        let mut script = program("ports");
        let model = driver.load(&script.to_string(), None).unwrap();
        assert_eq!(model.inputs(), [port("in000", 3), port("in001", 100)]);
        assert_eq!(model.outputs(), [port("out000", 3), port("out001", 100)]);

        script["attributes"]["NetworkStatusList"][0]["LiveInputList"] =
            json!([layout("t0", 7), layout("t1", 9)]);
        let by_position = driver.load(&script.to_string(), None).unwrap();
        assert_eq!(by_position.inputs(), [port("in000", 7), port("in001", 9)]);
    });
}

#[test]
fn attributes_of_another_form_are_refused_and_the_program_unloaded() {
    check(|driver| {
        let first = "/attributes/NetworkStatusList/0/LiveInputList/0";
        for (path, value, words) in [
            ("/attributes".into(), json!({}), "ANEFModelDescription is missing"),
            ("/attributes".into(), json!("text"), "ANEFModelDescription is missing"),
            ("/attributes/NetworkStatusList".into(), json!([]), "NetworkStatusList has"),
            ("/attributes/NetworkStatusList/0/LiveInputList".into(), json!([]), "0 layouts"),
            (format!("{first}/Width"), json!("5"), "in port in001, Width has"),
            (format!("{first}/Height"), json!(-1), "Height has"),
            (format!("{first}/Type"), json!("Int8"), "the type is Int8"),
            (format!("{first}/Interleave"), json!(4), "Interleave is 4"),
            (format!("{first}/RowStride"), json!(8), "overlap"),
            (format!("{first}/BatchStride"), json!(256), "do not fit"),
        ] {
            let mut script = program("attributes");
            *script.pointer_mut(&path).unwrap() = value;
            assert_fails(driver.load(&script.to_string(), None), ErrorKind::Refused, words);
        }
    });
}

#[test]
fn compile_failures_are_classified_and_only_a_shortage_is_tried_again() {
    check(|driver| {
        let crash = "The connection to service named com.apple.ANECompilerService was interrupted";
        for (reason, kind, words, tries) in [
            (failure(1, "err=(InvalidMILProgram)"), ErrorKind::Refused, "InvalidMILProgram", 1),
            (failure(10, "verifyBundleAtPath"), ErrorKind::Refused, "code 10", 1),
            (Value::Null, ErrorKind::Refused, "gave no reason", 1),
            (failure(4097, crash), ErrorKind::CompilerCrashed, "interrupted", 1),
            (failure(22, "Failed to HandleANELayer"), ErrorKind::Refused, "HandleANELayer", 1),
            (failure(22, "failed to allocate"), ErrorKind::OutOfResources, "allocate", 2),
        ] {
            let text = failing("compile", "compile", json!([reason, reason, reason]));
            let compiles =
                compiles_in(|| assert_fails(driver.load(&text, Some(&[1])), kind, words));
            assert_eq!(compiles, tries);
        }
    });
}

#[test]
fn the_compiler_is_left_alone_after_it_crashes() {
    check(|_| {
        let pause_after_crash = Duration::from_millis(300);
        let driver = Options { pause_after_crash, ..known_api() }.open().unwrap();
        let crash = failure(4097, "connection to com.apple.ANECompilerService");
        let start = Instant::now();
        assert!(driver.load(&failing("crash", "compile", json!([crash])), None).is_err());
        driver.load(&program("after a crash").to_string(), None).unwrap();
        assert!(start.elapsed() >= pause_after_crash);
    });
}

#[test]
fn a_load_is_tried_twice_and_no_more() {
    check(|driver| {
        assert_eq!(run(driver, &failing("once", "load", json!([null])), None), Ok([10, 20]));
        let full = failure(54, "no ANE resources");
        let twice = failing("twice", "load", json!([full, full]));
        assert_fails(driver.load(&twice, None), ErrorKind::OutOfResources, "no ANE resources");
    });
}

#[test]
fn a_failed_evaluate_is_reported_unless_it_is_transient() {
    check(|driver| {
        let evaluate =
            |reason| run(driver, &failing("evaluate", "evaluate", json!([reason])), None);
        assert_fails(evaluate(failure(42, "status=0x1d")), ErrorKind::Failed, "status=0x1d");
        assert_fails(evaluate(Value::Null), ErrorKind::Failed, "gave no reason");
        assert_eq!(evaluate(failure(9, "preempted (transient; retry)")), Ok([10, 20]));
    });
}

#[test]
fn the_cache_spares_a_compile_unless_it_is_stale_or_switched_off() {
    check(|driver| {
        let text = program("cache").to_string();
        let compiles = |driver| compiles_in(|| assert_eq!(run(driver, &text, None), Ok([10, 20])));
        assert_eq!([compiles(driver), compiles(driver)], [1, 0]);
        let purges = count(c"purges");
        assert_eq!(with_fault(c"stale_cache", || compiles(driver)), 1);
        assert_eq!(count(c"purges"), purges + 1);
        driver.load(&text, None).unwrap().purge();
        assert_eq!(compiles(driver), 1);
        assert_eq!(with_fault(c"evicted", || compiles(driver)), 1);

        let forced = Options { recompile: true, ..known_api() }.open().unwrap();
        let purges = count(c"purges");
        assert_eq!((compiles(&*forced), count(c"purges")), (1, purges + 1));

        let load = || assert_fails(driver.load(&text, None), ErrorKind::OutOfResources, "code 54");
        assert_eq!(with_fault(c"engine_full", || compiles_in(load)), 0);
    });
}

#[test]
fn every_nil_from_the_framework_is_an_error() {
    check(|driver| {
        assert_fails(driver.load("", None), ErrorKind::Refused, "no descriptor");
        for (fault, kind, words) in [
            (c"nil_model", ErrorKind::Refused, "no model"),
            (c"nil_wrapper", ErrorKind::Failed, "did not accept a surface"),
            (c"nil_request", ErrorKind::Failed, "no request"),
        ] {
            let result = with_fault(fault, || run(driver, &program("nil").to_string(), None));
            assert_fails(result, kind, words);
        }
    });
}

#[test]
fn surfaces_are_whole_zeroed_pages_or_an_error() {
    check(|driver| {
        let surface = driver.surface(16_385).unwrap();
        assert_eq!((surface.size(), fill_of(&surface)), (32_768, 0));
        assert_eq!(driver.surface(0).unwrap().size(), 16_384);
        for fault in [c"null_surface", c"short_surface"] {
            let result = with_fault(fault, || driver.surface(100));
            assert_fails(result, ErrorKind::OutOfResources, "no surface of 100 bytes");
        }
        assert_fails(driver.surface(usize::MAX), ErrorKind::OutOfResources, "no surface");
        let read = with_fault(c"lock_fails", || surface.read(&mut |_| panic!("not locked")));
        assert_fails(read, ErrorKind::Failed, "0xe00002cc");
    });
}

#[test]
fn surfaces_that_do_not_fit_are_refused_before_the_engine_sees_them() {
    check(|driver| {
        let model = driver.load(&program("bind").to_string(), None).unwrap();
        let ([a, b], outputs) = (surfaces(driver, [1, 2]), surfaces(driver, [0, 0]));
        let foreign: Arc<dyn Surface> = Arc::new(MemorySurface::new(25_600).unwrap());
        for (inputs, words) in [
            (vec![a.clone()], "2 ports were given 1"),
            (vec![a.clone(), driver.surface(1).unwrap()], "in001 needs 25600 bytes"),
            (vec![a, foreign], "another driver's"),
            (vec![b.clone(), outputs[0].clone()], "appears twice"),
        ] {
            assert_fails(model.bind(&inputs, &outputs), ErrorKind::Failed, words);
        }
        model.bind(&[b.clone(), b], &outputs).unwrap().evaluate().unwrap();
        assert_eq!(outputs.each_ref().map(fill_of), [2, 2]);
    });
}

#[test]
fn threads_compile_the_same_program_one_at_a_time() {
    check(|_| {
        let text = program("threads").to_string();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                let driver = Options { recompile: true, ..known_api() }.open().unwrap();
                let text = &text;
                scope.spawn(move || {
                    (0..20).for_each(|_| assert_eq!(run(&*driver, text, Some(&[1])), Ok([11, 21])));
                });
            }
        });
    });
}

#[test]
fn requests_that_feed_each_other_run_from_two_threads_without_deadlock() {
    check(|driver| {
        let model = driver.load(&program("ring").to_string(), Some(&[1])).unwrap();
        let (left, right) = (surfaces(driver, [0, 0]), surfaces(driver, [0, 0]));
        let requests = [model.bind(&left, &right).unwrap(), model.bind(&right, &left).unwrap()];
        std::thread::scope(|scope| {
            for mut request in requests {
                scope.spawn(move || (0..300).for_each(|_| request.evaluate().unwrap()));
            }
            // A torn surface would hold two values.
            (0..300).for_each(|_| _ = fill_of(&left[0]));
        });
    });
}

#[test]
fn an_identifier_that_is_a_path_is_never_created_or_deleted() {
    check(|driver| {
        let text = failing("identifier", "identifier", json!("a/b"));
        assert_fails(driver.load(&text, None), ErrorKind::Failed, "no folder name");
    });
}

#[test]
fn the_next_load_removes_the_folder_of_a_process_that_died_compiling() {
    const NAME: &str = "the_next_load_removes_the_folder_of_a_process_that_died_compiling";
    let text = program("death").to_string();
    if std::env::var_os("DIE_COMPILING").is_some() {
        let _ = with_fault(c"crash_in_compile", || known_api().open()?.load(&text, None));
    }
    check(|driver| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let died = child.arg(NAME).env("DIE_COMPILING", "1").output().unwrap();
        assert_eq!((died.status.code(), staging_folders().len()), (Some(9), 1));
        driver.load(&text, None).unwrap();
    });
}

/// Runs the test of this name in a process of its own, where it returns true. A stalled driver
/// unloads nothing, which would spoil the other tests' counts.
fn is_alone(name: &str) -> bool {
    if std::env::var_os("ALONE").is_some() {
        return true;
    }
    check(|_| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let done = child.args([name, "--exact"]).env("ALONE", "1").output().unwrap();
        let printed = String::from_utf8_lossy(&done.stdout);
        assert!(done.status.success() && printed.contains("1 passed"), "{printed}");
    });
    false
}

fn requests() -> [i64; 4] {
    [c"compiles", c"loads", c"evaluations", c"programs"].map(count)
}

#[test]
fn a_call_that_never_returns_is_abandoned_and_no_request_follows() {
    if !is_alone("a_call_that_never_returns_is_abandoned_and_no_request_follows") {
        return;
    }
    let driver = Options { longest_call: Duration::from_secs(2), ..known_api() }.open().unwrap();
    let model = driver.load(&program("hang").to_string(), None).unwrap();
    let (inputs, outputs) = (surfaces(&*driver, [1, 2]), surfaces(&*driver, [0, 0]));
    let mut request = model.bind(&inputs, &outputs).unwrap();
    with_fault(c"hang", || {
        assert_fails(request.evaluate(), ErrorKind::Stalled, "35 minutes");
        let before = requests();
        assert_fails(request.evaluate(), ErrorKind::Stalled, "has taken 2 s");
        assert_fails(
            driver.load(&program("next").to_string(), None),
            ErrorKind::Stalled,
            "stalled",
        );
        assert_fails(inputs[0].write(&mut |_| ()), ErrorKind::Stalled, "stalled");
        assert_eq!(fill_of(&inputs[1]), 2);
        drop((request, model));
        assert_eq!(requests(), before);
    });
}

#[test]
fn a_cancelled_call_is_a_stall_and_is_not_tried_again() {
    if !is_alone("a_cancelled_call_is_a_stall_and_is_not_tried_again") {
        return;
    }
    for words in ["status=0xf : statusType=0x9 (transient; retry)", "Request cancelled"] {
        let (driver, before) = (known_api().open().unwrap(), count(c"evaluations"));
        let text = failing("cancelled", "evaluate", json!([failure(8, words)]));
        assert_fails(run(&*driver, &text, None), ErrorKind::Stalled, words);
        assert_fails(driver.load(&text, None), ErrorKind::Stalled, words);
        assert_eq!(count(c"evaluations"), before + 1);
    }
}

#[test]
fn a_cancelled_load_waits_once_and_is_then_a_stall() {
    check(|_| {
        let pause_after_cancel = Duration::from_millis(400);
        let driver = Options { pause_after_cancel, ..known_api() }.open().unwrap();
        let (cancelled, start) = (failure(8, "Request cancelled"), Instant::now());
        assert_eq!(run(&*driver, &failing("soon", "load", json!([cancelled])), None), Ok([10, 20]));
        assert!(start.elapsed() >= pause_after_cancel);
        let always = failing("always", "load", json!([cancelled, cancelled, cancelled]));
        assert_fails(driver.load(&always, None), ErrorKind::Stalled, "Request cancelled");
    });
}

#[test]
fn a_second_process_is_refused_the_engine_and_told_who_has_it() {
    const NAME: &str = "a_second_process_is_refused_the_engine_and_told_who_has_it";
    if let Ok(lock_name) = std::env::var("HELD_LOCK") {
        let driver = Options { lock_name, ..known_api() }.open().unwrap();
        let holder = format!("process {} (driver", std::os::unix::process::parent_id());
        assert_fails(driver.claim(), ErrorKind::Unavailable, &holder);
        return assert_fails(driver.load("{}", None), ErrorKind::Unavailable, &holder);
    }
    check(|driver| {
        driver.claim().unwrap();
        known_api().open().unwrap().claim().unwrap();
        let mut child = Command::new(std::env::current_exe().unwrap());
        let done = child.arg(NAME).env("HELD_LOCK", known_api().lock_name).output().unwrap();
        let printed = String::from_utf8_lossy(&done.stdout);
        assert!(done.status.success() && printed.contains("1 passed"), "{printed}");
    });
}
