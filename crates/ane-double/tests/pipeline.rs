//! Real MIL through Apple's driver, with the simulator doing the double's arithmetic.
//!
//! This is the whole path of a Mac. It holds the runtime to what the simulator alone does not
//! have: surfaces larger than their ports, locks, staging, and the cache.

use std::sync::{Arc, Mutex, PoisonError};

use anetrain_ane::{Ane, AneOptions, Form, WeightGrads};
use anetrain_ane_double::{Backend, Bytes, count, known_api, set_backend};
use anetrain_ane_sim::Simulator;
use anetrain_ane_sys::{Chip, CompiledProgram, Driver, DriverError, Element, Port, Surface};
use anetrain_conformance::{FP16_TOLERANCE, Suite};
use anetrain_probes::{Finding, bench, examine};
use serde_json::{Value, json};

type Compiled = Arc<(Simulator, Box<dyn CompiledProgram>)>;

static PROGRAMS: Mutex<Vec<Compiled>> = Mutex::new(Vec::new());

fn layouts(ports: &[Port]) -> Value {
    let layout = |Port { name, element, shape, strides }: &Port| {
        json!({
            "Name": name, "Type": if *element == Element::F16 { "Float16" } else { "Float32" },
            "Batches": shape[0], "Channels": shape[1], "Height": shape[2], "Width": shape[3],
            "BatchStride": strides[0], "PlaneStride": strides[1], "RowStride": strides[2],
        })
    };
    ports.iter().map(layout).collect()
}

fn compile(text: &str, blob: Option<&[u8]>) -> Result<Value, DriverError> {
    // The double says that it is an M2. Nothing here unloads, so each program gets its own.
    let simulator = Simulator::new(Chip::M2);
    let model = simulator.load(text, blob)?;
    let names = |ports: &[Port]| ports.iter().map(|port| port.name.clone()).collect::<Value>();
    let attributes = json!({
        "ANEFModelDescription": {
            "kANEFModelInputSymbolsArrayKey": names(model.inputs()),
            "kANEFModelOutputSymbolsArrayKey": names(model.outputs()),
        },
        "NetworkStatusList":
            [{"LiveInputList": layouts(model.inputs()), "LiveOutputList": layouts(model.outputs())}],
    });
    let mut programs = PROGRAMS.lock().unwrap();
    programs.push(Arc::new((simulator, model)));
    Ok(json!({"program": programs.len() - 1, "attributes": attributes}))
}

unsafe extern "C" fn script(text: Bytes, blob: Bytes) -> Bytes {
    let [text, blob] = [text, blob].map(|Bytes { start, length }| {
        // SAFETY: the double passes the contents of living `NSData` objects, or null.
        (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, length) })
    });
    let script = compile(str::from_utf8(text.unwrap()).unwrap(), blob).unwrap_or_else(
        |error| json!({"compile": [{"domain": "simulator", "code": 1, "text": error.message}]}),
    );
    let script = script.to_string().leak();
    Bytes { start: script.as_mut_ptr(), length: script.len() }
}

unsafe extern "C" fn run(program: i64, inputs: *const Bytes, outputs: *const Bytes) -> bool {
    let compiled = PROGRAMS.lock().unwrap()[program as usize].clone();
    let (simulator, model) = &*compiled;
    let surfaces = |ports: &[Port]| -> Vec<Arc<dyn Surface>> {
        ports.iter().map(|port| simulator.surface(port.bytes()).unwrap()).collect()
    };
    let (from, to) = (surfaces(model.inputs()), surfaces(model.outputs()));
    let start = |all: *const Bytes, port: usize, needed: usize| {
        // SAFETY: the driver binds one surface to each port.
        let Bytes { start, length } = unsafe { all.add(port).read() };
        assert!(length >= needed);
        start
    };
    for (port, surface) in from.iter().enumerate() {
        let (size, source) = (surface.size(), start(inputs, port, surface.size()));
        // SAFETY: both have `size` bytes, and the driver keeps writers away during a call.
        surface.write(&mut |bytes| unsafe { source.copy_to(bytes.as_mut_ptr(), size) }).unwrap();
    }
    let result = model.bind(&from, &to).and_then(|mut request| request.evaluate());
    for (port, surface) in to.iter().enumerate() {
        let (size, target) = (surface.size(), start(outputs, port, surface.size()));
        // SAFETY: both have `size` bytes, and the driver keeps everybody away during a call.
        surface.read(&mut |bytes| unsafe { target.copy_from(bytes.as_ptr(), size) }).unwrap();
    }
    result.is_ok()
}

/// Runs one test at a time, and checks that it leaves no program loaded and no object alive.
fn check(test: impl FnOnce(Arc<dyn Driver>)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    set_backend(&Backend { script, run });
    let held = || (count(c"programs"), count(c"objects"));
    let before = held();
    test(known_api().open().unwrap());
    assert_eq!(held(), before);
}

fn strict(driver: &Arc<dyn Driver>, form: Form, weight_grads: WeightGrads) -> Ane {
    Ane::new(driver.clone(), AneOptions { form, weight_grads, strict: true, ..Default::default() })
}

#[test]
fn a_model_trains_in_every_form_and_with_weight_gradients_anywhere() {
    check(|driver| {
        for (form, weight_grads) in [
            (Form::Fused, WeightGrads::Auto),
            (Form::Fused, WeightGrads::Cpu),
            (Form::Plain, WeightGrads::Ane),
            (Form::Packed, WeightGrads::Ane),
        ] {
            let device = strict(&driver, form, weight_grads);
            Suite::new(&device, FP16_TOLERANCE).only("llama_odd").gradients();
        }
    });
}

#[test]
fn a_model_decodes() {
    check(|driver| {
        let device = strict(&driver, Form::Fused, WeightGrads::Auto);
        Suite::new(&device, FP16_TOLERANCE).only("llama_odd").decoding();
    });
}

#[test]
fn the_probes_and_a_benchmark_agree_with_the_simulator() {
    check(|driver| {
        let odd: Vec<Finding> =
            examine(&*driver).filter(|it| it.differs || it.is_problem()).collect();
        assert!(odd.is_empty(), "{odd:#?}");
        for case in bench::Suite::Dispatch.cases(false) {
            case.measure(&*driver).unwrap();
        }
    });
}
