//! The strided, chunked and threaded kernels against plain index arithmetic.
//! `checks/test_mil.py` compares each op's meaning with `coremltools` and PyTorch.

use anetrain_ane_sys::{CompiledProgram, Driver};
use anetrain_mil::{Builder, Value};
use anetrain_mil_eval::{HostDriver, read_port, write_port};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

type Shape = [usize; 4];

/// Whole numbers from -3 to 3, so that sums are exact in any order.
fn element(seed: usize, index: Shape) -> f32 {
    let mixed = index.iter().fold(seed + 1, |hash, at| (hash * 8191 + at * at + at) % 65521);
    (mixed % 7) as f32 - 3.0
}

fn indices(shape: Shape) -> impl Iterator<Item = Shape> {
    let [_, c, h, w] = shape;
    (0..shape.iter().product())
        .map(move |at: usize| [at / (c * h * w), at / (h * w) % c, at / w % h, at % w])
}

fn load(
    shapes: &[Shape],
    body: impl FnOnce(&mut Builder, &[Value]) -> Value,
) -> Box<dyn CompiledProgram> {
    let mut builder = Builder::new();
    let inputs = shapes.iter().enumerate();
    let inputs: Vec<_> =
        inputs.map(|(at, shape)| builder.input(&format!("in{at}"), shape)).collect();
    let result = body(&mut builder, &inputs);
    // An fp32 port shows every bit of the result.
    let fp32 = anetrain_mil::Literal::string("fp32").into();
    let result = builder.op("cast", [("x", result.into()), ("dtype", fp32)]);
    builder.output("out", result);
    HostDriver::new().load(&builder.finish().program.to_string(), None).unwrap()
}

/// Input `i` holds `element(seed + i, ..)`.
fn run(model: &dyn CompiledProgram, seed: usize) -> Vec<f32> {
    let surface = |bytes| HostDriver::new().surface(bytes).unwrap();
    let inputs: Vec<_> = model.inputs().iter().map(|port| surface(port.bytes())).collect();
    for (at, (port, input)) in model.inputs().iter().zip(&inputs).enumerate() {
        let values: Vec<_> = indices(port.shape).map(|index| element(seed + at, index)).collect();
        write_port(port, &**input, &values).unwrap();
    }
    let port = &model.outputs()[0];
    let (outputs, mut values) = ([surface(port.bytes())], vec![0.0; port.shape.iter().product()]);
    model.bind(&inputs, &outputs).unwrap().evaluate().unwrap();
    read_port(port, &*outputs[0], &mut values).unwrap();
    values
}

fn agrees(model: Box<dyn CompiledProgram>, shape: Shape, expected: impl Fn(Shape) -> f32) {
    assert_eq!(model.outputs()[0].shape, shape);
    assert!(run(&*model, 0).into_iter().eq(indices(shape).map(expected)), "{shape:?}");
}

fn masked<T: Copy>(values: [T; 4], marks: [bool; 4], other: T) -> [T; 4] {
    std::array::from_fn(|axis| if marks[axis] { other } else { values[axis] })
}

/// Mostly small, and at times large enough to be cut into chunks and shared between threads.
fn shape() -> impl Strategy<Value = Shape> {
    let size = || prop::sample::select(vec![1, 2, 3, 8]);
    prop_oneof![12 => [size(), size(), size(), size()], 1 => Just([2, 72, 24, 41])]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn operands_broadcast(shape in shape(), left: [bool; 4], right: [bool; 4]) {
        let model = load(&[masked(shape, left, 1), masked(shape, right, 1)], |b, v| b.sub(v[0], v[1]));
        let result = masked(shape, std::array::from_fn(|axis| left[axis] && right[axis]), 1);
        agrees(model, result, |at| element(0, masked(at, left, 0)) - element(1, masked(at, right, 0)));
    }

    #[test]
    fn any_axes_transpose(shape in shape(), perm in Just([0, 1, 2, 3]).prop_shuffle()) {
        let model = load(&[shape], |b, v| b.transpose(v[0], &perm));
        let source = |at: Shape| std::array::from_fn(|axis| at[perm.iter().position(|&to| to == axis).unwrap()]);
        agrees(model, perm.map(|axis| shape[axis]), |at| element(0, source(at)));
    }

    #[test]
    fn any_axes_reduce(shape in shape(), reduced: [bool; 4]) {
        let axes: Vec<_> = (0..4).filter(|&axis| reduced[axis]).collect();
        let model = load(&[shape], |b, v| b.reduce("reduce_sum_square", v[0], &axes));
        agrees(model, masked(shape, reduced, 1), |at| {
            let folded = indices(masked(shape, reduced.map(|is| !is), 1));
            folded.map(|by| element(0, std::array::from_fn(|axis| at[axis] + by[axis])).powi(2)).sum()
        });
    }

    #[test]
    fn a_slice_joins_its_source_on_any_axis(shape in shape(), axis in 0..4usize) {
        let (mut begin, mut size, mut result) = ([0; 4], shape, shape);
        begin[axis] = shape[axis] / 2;
        size[axis] -= begin[axis];
        result[axis] += size[axis];
        let model = load(&[shape], |b, v| {
            let tail = b.slice_by_size(v[0], &begin, &size);
            b.concat(&[tail, v[0]], axis)
        });
        agrees(model, result, |mut at| {
            at[axis] = (at[axis] + begin[axis]) - if at[axis] < size[axis] { 0 } else { shape[axis] };
            element(0, at)
        });
    }

    #[test]
    fn products_broadcast_and_transpose(shape in shape(), flags: [bool; 6], depth in 1..12usize) {
        let [n, c, rows, columns] = shape;
        let stored = |side: usize, [n, c, h, w]: Shape, unit| {
            let matrix = if flags[side] { [n, c, w, h] } else { [n, c, h, w] };
            masked(matrix, [flags[2 + side], flags[4 + side], false, false], unit)
        };
        let shapes = [stored(0, [n, c, rows, depth], 1), stored(1, [n, c, depth, columns], 1)];
        let model = load(&shapes, |b, v| b.matmul(v[0], v[1], flags[0], flags[1]));
        let result = masked(shape, [flags[2] && flags[3], flags[4] && flags[5], false, false], 1);
        agrees(model, result, |[n, c, h, w]| {
            let term = |k| element(0, stored(0, [n, c, h, k], 0)) * element(1, stored(1, [n, c, k, w], 0));
            (0..depth).map(term).sum()
        });
    }
}

#[test]
fn bits_depend_neither_on_the_thread_count_nor_on_other_requests() {
    let model = load(&[[1, 1, 4096, 64], [1, 1, 64, 96]], |b, v| {
        let (x, y) = (b.sigmoid(v[0]), b.sigmoid(v[1]));
        let product = b.matmul(x, y, false, false);
        let shares = b.softmax(product, 2);
        let weighted = b.mul(shares, product);
        b.reduce_sum(weighted, &[2])
    });
    let on = |threads, seed| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| run(&*model, seed))
    };
    let alone = [on(1, 0), on(1, 5)];
    assert_ne!(alone[0], alone[1]);
    let together = std::thread::scope(|scope| {
        [scope.spawn(|| on(3, 0)), scope.spawn(|| on(2, 5))].map(|thread| thread.join().unwrap())
    });
    assert_eq!(together, alone);
}

#[test]
fn a_tensor_too_large_to_hold_is_refused_by_name() {
    let mut b = Builder::new();
    let (x, y) = (b.input("x", &[65536, 1]), b.input("y", &[65536]));
    let outer = b.mul(x, y);
    b.output("outer", outer);
    let error = HostDriver::new().load(&b.finish().program.to_string(), None).err().unwrap();
    assert!(error.message.contains("`outer`"), "{error}");
}
