//! The reported traps, each on the chips that have it, and the injected faults.

use std::sync::Arc;

use anetrain_ane_sim::{Counters, Fault, Faulty, Simulator};
use anetrain_ane_sys::Chip::{self, M1, M2, M3, M4, M5};
use anetrain_ane_sys::{Driver, DriverError, ErrorKind, Port, Surface};
use anetrain_mil::{Builder, DType, Literal, Module, Type, Value};
use anetrain_mil_eval::{HostDriver, read_port, write_port};
use half::f16;

type Input<'a> = (&'a [usize], &'a [f32]);
const INF: f32 = f32::INFINITY;

fn module(shapes: &[&[usize]], body: impl FnOnce(&mut Builder, &[Value]) -> Value) -> Module {
    let mut builder = Builder::new();
    let inputs = shapes.iter().enumerate();
    let inputs: Vec<_> =
        inputs.map(|(at, shape)| builder.input(&format!("in{at}"), shape)).collect();
    let result = body(&mut builder, &inputs);
    builder.output("out", result);
    builder.finish()
}

fn surfaces(driver: &dyn Driver, ports: &[Port]) -> Result<Vec<Arc<dyn Surface>>, DriverError> {
    ports.iter().map(|port| driver.surface(port.bytes())).collect()
}

/// Each input's numbers repeat to fill its shape.
fn try_run(
    driver: &dyn Driver,
    inputs: &[Input],
    body: impl FnOnce(&mut Builder, &[Value]) -> Value,
) -> Result<Vec<f32>, DriverError> {
    let module = module(&inputs.iter().map(|input| input.0).collect::<Vec<_>>(), body);
    let model = driver.load(&module.program.to_string(), module.blob.as_deref())?;
    let (given, results) = (surfaces(driver, model.inputs())?, surfaces(driver, model.outputs())?);
    for ((port, surface), (shape, values)) in model.inputs().iter().zip(&given).zip(inputs) {
        let values: Vec<_> = values.iter().copied().cycle().take(shape.iter().product()).collect();
        write_port(port, &**surface, &values)?;
    }
    model.bind(&given, &results)?.evaluate()?;
    let port = &model.outputs()[0];
    let mut values = vec![0.0; port.shape.iter().product()];
    read_port(port, &*results[0], &mut values)?;
    Ok(values)
}

fn run(
    chip: Chip,
    inputs: &[Input],
    body: impl FnOnce(&mut Builder, &[Value]) -> Value,
) -> Vec<f32> {
    try_run(&Simulator::new(chip), inputs, body).unwrap()
}

/// One element of a product of `size` rows and columns, with these factors along the contraction.
fn dot(driver: &dyn Driver, size: usize, x: &[f32], y: &[f32]) -> f32 {
    let shape = [size, 512];
    try_run(driver, &[(&shape, x), (&shape, y)], |b, v| b.matmul(v[0], v[1], false, true)).unwrap()
        [0]
}

fn subtract(driver: &dyn Driver) -> Result<f32, DriverError> {
    Ok(try_run(driver, &[(&[72], &[5.0]), (&[72], &[3.0])], |b, v| b.sub(v[0], v[1]))?[0])
}

#[test]
fn each_op_rounds_to_fp16_where_the_host_does_not() {
    let inputs: &[Input] = &[(&[1], &[2048.0]), (&[1], &[0.5])];
    let body = |b: &mut Builder, v: &[Value]| {
        let sum = b.add(v[0], v[1]);
        b.sub(sum, v[0])
    };
    assert_eq!(run(M4, inputs, body), [0.0]);
    assert_eq!(try_run(&HostDriver::new(), inputs, body).unwrap(), [0.5]);
}

#[test]
fn ties_go_to_even_on_m1_upwards_from_m5_and_away_from_zero_between() {
    let sums = Chip::ALL.map(|chip| {
        run(chip, &[(&[2], &[2048.0, -2048.0]), (&[2], &[1.0, -1.0])], |b, v| b.add(v[0], v[1]))
    });
    let (away, up) = ([2050.0, -2050.0], [2050.0, -2048.0]);
    assert_eq!(sums, [[2048.0, -2048.0], away, away, away, up, up]);
}

#[test]
fn a_product_is_infinite_from_32768_while_other_sums_keep_the_full_range() {
    for chip in Chip::ALL {
        let engine = Simulator::new(chip);
        for size in [2, 128] {
            assert_eq!(dot(&engine, size, &[8.0], &[7.5]), 30720.0);
            assert_eq!(dot(&engine, size, &[8.0], &[-8.0]), -INF);
        }
        let weights = [f16::from_f32(8.0); 512];
        let convolved = run(chip, &[(&[1, 512, 1, 1], &[8.0])], |b, v| {
            let weight = b.constant(&[1, 512, 1, 1], &weights);
            b.conv(v[0], weight)
        });
        assert_eq!(convolved, [INF]);
        assert_eq!(run(chip, &[(&[512], &[100.0])], |b, v| b.reduce_sum(v[0], &[0])), [51200.0]);
    }
}

#[test]
fn a_partial_sum_overflows_in_a_product_of_any_size() {
    let up_then_down = [[16.0; 256], [-16.0; 256]].concat();
    for chip in Chip::ALL {
        for size in [2, 128] {
            assert_eq!(dot(&Simulator::new(chip), size, &up_then_down, &[16.0]), INF);
        }
    }
}

#[test]
fn m1_flushes_subnormals_in_products_only() {
    let tiny = 2f32.powi(-15);
    for size in [2, 128] {
        assert_eq!(dot(&Simulator::new(M1), size, &[tiny], &[64.0]), 0.0);
        assert_eq!(dot(&Simulator::new(M5), size, &[tiny], &[64.0]), 1.0);
        let one_term = [[2f32.powi(-7)].as_slice(), &[0.0; 511]].concat();
        assert_eq!(dot(&Simulator::new(M1), size, &one_term, &[2f32.powi(-8)]), 0.0);
        assert_eq!(dot(&Simulator::new(M5), size, &one_term, &[2f32.powi(-8)]), tiny);
    }
    assert_eq!(run(M1, &[(&[1], &[tiny]), (&[1], &[0.5])], |b, v| b.mul(v[0], v[1])), [tiny / 2.0]);
}

#[test]
fn every_chip_rounds_terms_to_steps_of_two_to_the_minus_16_and_drops_smaller_ones() {
    let root = 2f32.powi(-8);
    for chip in Chip::ALL {
        for size in [2, 128] {
            let steps =
                |a: f32, b: f32| 128.0 * dot(&Simulator::new(chip), size, &[a * root], &[b * root]);
            assert_eq!([steps(1.0, 1.0), steps(1.25, 1.0), steps(1.25, 1.25)], [1.0, 1.0, 2.0]);
            // Over one step in size, but the exponents add up to -17.
            assert_eq!(steps(0.875, 1.75), 0.0);
        }
    }
}

#[test]
fn last_axis_slices_damage_values_before_m3() {
    let small = 1.0 / 64.0 + 31.0 / 65536.0;
    let values = [4094.0, -4096.0, small, 1.0 / 128.0];
    let slice = |chip, row, start| {
        run(chip, &[(&[2, 64], &values)], |b, v| b.slice_by_size(v[0], &[row, start], &[1, 4]))
    };
    for chip in [M1, M2] {
        assert_eq!(slice(chip, 1, 0), values);
        assert_eq!(slice(chip, 0, 32), [4094.0, -INF, small, 1.0 / 128.0]);
        assert_eq!(slice(chip, 0, 4), [4094.0, -INF, 1.0 / 64.0, 0.0]);
        let reversed = run(chip, &[(&[4], &values)], |b, v| {
            b.op("reverse", [("x", v[0].into()), ("axes", Literal::sizes(&[0]).into())])
        });
        assert_eq!(reversed, [0.0, 1.0 / 64.0, -INF, 4094.0]);
    }
    for chip in [M3, M4, M5] {
        assert_eq!(slice(chip, 0, 4), values);
    }
}

#[test]
fn an_overflow_turns_into_zero_on_m1() {
    let vanish = |b: &mut Builder, v: &[Value]| {
        let square = b.mul(v[0], v[0]);
        b.sub(square, square)
    };
    assert_eq!(run(M1, &[(&[1], &[300.0])], vanish), [0.0]);
    assert!(run(M4, &[(&[1], &[300.0])], vanish)[0].is_nan());
    assert_eq!(run(M1, &[(&[2], &[f32::NAN, -1.0])], |b, v| b.sqrt(v[0])), [INF, 0.0]);
    let log = |b: &mut Builder, v: &[Value]| {
        b.op("log", [("x", v[0].into()), ("epsilon", Literal::fp16(0.0).into())])
    };
    assert_eq!(run(M1, &[(&[2], &[0.0, -1.0])], log), [-45440.0, 0.0]);
}

#[test]
fn table_functions_are_as_coarse_as_reported_before_m5() {
    let sweep: Vec<_> = (-1536..1536).map(|step| step as f32 / 256.0).collect();
    let inputs: &[Input] = &[(&[sweep.len()], &sweep)];
    for (op, reported) in [("sigmoid", 0.0034), ("tanh", 0.0017), ("gelu", 0.0059)] {
        let body = |b: &mut Builder, v: &[Value]| {
            let mode = (op == "gelu").then(|| ("mode", Literal::string("EXACT").into()));
            b.op(op, mode.into_iter().chain([("x", v[0].into())]))
        };
        let exact = try_run(&HostDriver::new(), inputs, body).unwrap();
        let worst = |chip| {
            run(chip, inputs, body)
                .iter()
                .zip(&exact)
                .map(|(a, b)| (a - b).abs())
                .fold(0.0, f32::max)
        };
        // Both sides are rounded to fp16, whose step is 2⁻¹¹ below 1.
        assert!((worst(M1) - reported).abs() <= 0.0005, "{op}: {}", worst(M1));
        assert_eq!(worst(M4), worst(M1));
        assert!(worst(M5) <= 0.0005, "{op}: {}", worst(M5));
    }
    let tails = run(M2, &[(&[2], &[-10.0, -100.0])], |b, v| b.sigmoid(v[0]));
    assert!(tails[0] > 0.0 && tails[0] == tails[1]);
}

#[test]
fn fused_attention_heeds_a_mask_only_if_it_is_an_input() {
    let (shape, causal) = ([1, 1, 2, 1], [0.0, -65504.0, 0.0, 0.0]);
    let inputs: &[Input] = &[(&shape, &[0.0]), (&shape, &[2.0, 4.0]), (&[1, 1, 2, 2], &causal)];
    let attend = |driver: &dyn Driver, constant: bool| {
        let body = |b: &mut Builder, v: &[Value]| {
            let mask =
                if constant { b.constant(&[2, 2], &causal.map(f16::from_f32)) } else { v[2] };
            let arguments = [("query", v[0]), ("key", v[0]), ("value", v[1]), ("attn_mask", mask)];
            b.op("scaled_dot_product_attention", arguments.map(|(key, value)| (key, value.into())))
        };
        try_run(driver, inputs, body).unwrap()
    };
    for chip in Chip::ALL {
        assert_eq!(attend(&Simulator::new(chip), false), [2.0, 3.0]);
        assert_eq!(attend(&Simulator::new(chip), true), [3.0, 3.0]);
    }
    assert_eq!(attend(&HostDriver::new(), true), [2.0, 3.0]);
}

#[test]
fn ports_bind_by_sorted_name_with_rows_64_bytes_apart() {
    let mut b = Builder::new();
    let (z, a) = (b.input("z", &[2, 1]), b.input("a", &[2, 1]));
    let difference = b.sub(z, a);
    b.output("out", difference);
    let engine = Simulator::new(M4);
    let model = engine.load(&b.finish().program.to_string(), None).unwrap();
    assert_eq!([&model.inputs()[0].name, &model.inputs()[1].name], ["a", "z"]);

    let inputs = surfaces(&engine, model.inputs()).unwrap();
    let outputs = surfaces(&engine, model.outputs()).unwrap();
    let second_row = &mut |bytes: &mut [u8]| bytes[64..66].copy_from_slice(&f16::ONE.to_le_bytes());
    inputs[0].write(second_row).unwrap();
    model.bind(&inputs, &outputs).unwrap().evaluate().unwrap();
    let mut expected = [0; 128];
    expected[64..66].copy_from_slice(&f16::NEG_ONE.to_le_bytes());
    outputs[0].read(&mut |bytes| assert_eq!(bytes, expected)).unwrap();
}

#[test]
fn a_surface_that_is_too_small_foreign_or_bound_twice_fails() {
    let engine = Simulator::new(M1);
    let text = module(&[&[1, 8, 1, 16]], |b, v| b.abs(v[0])).program.to_string();
    let model = engine.load(&text, None).unwrap();
    let [dense, padded] = [8 * 32, 8 * 64].map(|bytes| [engine.surface(bytes).unwrap()]);
    let error = model.bind(&dense, &padded).unwrap().evaluate().unwrap_err();
    assert!(error.message.contains("0x1d") && error.message.contains("in0"), "{error}");
    assert!(model.bind(&padded, &padded).is_err());
    assert!(model.bind(&[HostDriver::new().surface(512).unwrap()], &padded).is_err());
}

#[test]
fn the_engine_holds_119_programs_until_one_is_unloaded() {
    let engine = Simulator::new(M4);
    let text = module(&[&[32]], |b, v| b.abs(v[0])).program.to_string();
    let mut models: Vec<_> = (0..119).map(|_| engine.load(&text, None).unwrap()).collect();
    let ports = [(); 2].map(|()| [engine.surface(64).unwrap()]);
    let mut request = models.pop().unwrap().bind(&ports[0], &ports[1]).unwrap();
    assert_eq!(engine.load(&text, None).err().unwrap().kind, ErrorKind::OutOfResources);
    request.evaluate().unwrap();
    let done = Counters { compiles: 120, evaluations: 1, ..Counters::default() };
    let busy = Counters { loaded_programs: 119, live_surfaces: 2, surface_bytes: 128, ..done };
    assert_eq!(engine.counters(), busy);

    drop((request, ports));
    models.push(engine.load(&text, None).unwrap());
    drop(models);
    assert_eq!(engine.counters(), Counters { compiles: 121, ..done });
}

#[test]
fn each_chip_refuses_by_its_own_rules() {
    let wide = |chip| try_run(&Simulator::new(chip), &[(&[16416], &[1.0])], |b, v| b.abs(v[0]));
    let error = wide(M3).unwrap_err();
    assert!(error.kind == ErrorKind::Refused && error.message.contains("R11"), "{error}");
    assert!(wide(M4).is_ok());

    let inputs: &[Input] = &[(&[2, 1, 1, 1], &[1.0]), (&[1, 1, 1, 1], &[1.0])];
    let batched = try_run(&Simulator::new(M1), inputs, |b, v| b.conv(v[0], v[1]));
    assert_eq!(batched.unwrap_err().kind, ErrorKind::CompilerCrashed);
}

#[test]
fn core_ml_runs_the_gather_that_the_engine_refuses() {
    let mut b = Builder::new();
    let ids = b.typed_input("ids", Type::new(DType::Int32, [1, 2]));
    let table = b.constant(&[3, 1], &[7.0, 8.0, 9.0].map(f16::from_f32));
    let rows = b.gather(table, ids, 0);
    b.output("rows", rows);
    let Module { program, blob } = b.finish();
    assert!(Simulator::new(M4).load(&program.to_string(), blob.as_deref()).is_err());

    let engine = Simulator::behind_core_ml(M4);
    let model = engine.load(&program.to_string(), blob.as_deref()).unwrap();
    let [ids, rows] =
        [model.inputs(), model.outputs()].map(|ports| surfaces(&engine, ports).unwrap());
    let (mut request, mut found) = (model.bind(&ids, &rows).unwrap(), [0.0; 2]);
    write_port(&model.inputs()[0], &*ids[0], &[2.0, 0.0]).unwrap();
    request.evaluate().unwrap();
    read_port(&model.outputs()[0], &*rows[0], &mut found).unwrap();
    assert_eq!(found, [9.0, 7.0]);
    write_port(&model.inputs()[0], &*ids[0], &[3.0, 0.0]).unwrap();
    assert!(request.evaluate().is_err());
}

#[test]
fn each_injected_fault_strikes_when_it_says() {
    use ErrorKind::{CompilerCrashed, Failed, OutOfResources, Refused, Unavailable};
    let cases = [
        (Fault::Refuse, [Err(Refused); 3]),
        (Fault::CompilerCrash, [Err(CompilerCrashed); 3]),
        (Fault::MissingClass, [Err(Unavailable); 3]),
        (Fault::Zeros, [Ok(0.0); 3]),
        (Fault::ZerosAtSize(72), [Ok(0.0); 3]),
        (Fault::ZerosAtSize(50), [Ok(2.0); 3]),
        (Fault::SwapPorts, [Ok(-2.0); 3]),
        (Fault::FailOnce(2), [Ok(2.0), Err(Failed), Ok(2.0)]),
        (Fault::FailFrom(2), [Ok(2.0), Err(Failed), Err(Failed)]),
        (Fault::NullSurfaceFrom(7), [Ok(2.0), Ok(2.0), Err(OutOfResources)]),
    ];
    for (fault, expected) in cases {
        let driver = Faulty::new(Arc::new(Simulator::new(M4)), fault);
        let outcomes = [(); 3].map(|()| subtract(&driver).map_err(|error| error.kind));
        assert_eq!(outcomes, expected, "{fault:?}");
        assert_eq!(driver.injected(), expected.iter().filter(|one| **one != Ok(2.0)).count());
    }
    let picky = |op: &'static str| {
        Faulty::new(Arc::new(Simulator::new(M4)), Fault::Refuse).only(move |text| text.contains(op))
    };
    assert!(subtract(&picky("sub(")).is_err() && subtract(&picky("softmax(")).is_ok());
}
