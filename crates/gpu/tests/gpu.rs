//! The GPU against the reference. Run with `cargo test -p anetrain-gpu -- --include-ignored`.

use std::sync::LazyLock;

use anetrain_conformance::{
    ADAMW, Case, F32_TOLERANCE, FP16_TOLERANCE, Llama, Suite, cases, random_tokens, relative_error,
};
use anetrain_gpu::{Gpu, GpuOptions};
use anetrain_ir::{
    Builder, Call, Device, Error, Heads, KvCache, Op, Param, ParamId, Program, Reference, Result,
    Type, Weights, int8, interpret,
};
use half::f16;

/// Six roundings to f16 of 2⁻¹¹ each. Only weights, keys and values are rounded at all.
const HALF_TOLERANCE: f64 = 3e-3;

const F32: GpuOptions =
    GpuOptions { full_precision: true, max_buffer_bytes: None, max_workgroups: None };

static HALF: LazyLock<Gpu> = LazyLock::new(|| Gpu::new().unwrap());
static FULL: LazyLock<Gpu> = LazyLock::new(|| Gpu::with_options(&F32).unwrap());
/// wgpu enforces these limits, so a kernel that oversteps one fails.
static CRAMPED: LazyLock<Gpu> = LazyLock::new(|| {
    let options = GpuOptions { max_buffer_bytes: Some(4096), max_workgroups: Some(13), ..F32 };
    Gpu::with_options(&options).unwrap()
});

fn in_both_precisions(group: impl Fn(Suite<'_>)) {
    group(Suite::new(&*FULL, F32_TOLERANCE));
    group(Suite::new(&*HALF, FP16_TOLERANCE));
}

fn loss(device: &dyn Device, case: &Case) -> Result<f64> {
    device.load(&case.program, &case.workload(None), &case.weights)?.evaluate(&case.batch(1))
}

/// The logits after `tokens`, fed in chunks of `chunk`.
fn logits(device: &dyn Device, case: &Case, tokens: &[u32], chunk: usize) -> Vec<f32> {
    let mut decoder = device.load_decoder(&case.program, tokens.len(), &case.weights).unwrap();
    let mut logits = vec![0.0; case.program.vocabulary()];
    tokens.chunks(chunk).for_each(|chunk| decoder.feed(chunk, &mut logits).unwrap());
    logits
}

fn assert_same_loss(device: &dyn Device, case: &Case, tolerance: f64) {
    let (actual, expected) = (loss(device, case).unwrap(), loss(&Reference, case).unwrap());
    assert!((actual / expected - 1.0).abs() < tolerance, "{actual} for {expected}");
}

fn scale_weights(case: &mut Case, suffix: &str, factor: f32) {
    let params = case.program.params.iter().zip(&mut case.weights);
    for (_, weight) in params.filter(|(param, _)| param.name.ends_with(suffix)) {
        weight.iter_mut().for_each(|x| *x *= factor);
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn evaluation_conforms() {
    in_both_precisions(|suite| {
        suite.forward();
        suite.evaluation_contract();
    });
}

#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn decoding_conforms() {
    in_both_precisions(|suite| {
        suite.decoding();
        suite.decoding_contract();
    });
}

/// What is left is the rounding of keys and values.
#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn weights_that_fit_f16_leave_little_error() {
    for mut case in cases().into_iter().filter(|case| case.name.starts_with("llama")) {
        case.weights.iter_mut().flatten().for_each(|x| *x = f16::from_f32(*x).to_f32());
        let tokens = random_tokens(6, case.program.vocabulary(), 1);
        let [actual, expected] =
            [&*HALF as &dyn Device, &Reference].map(|it| logits(it, &case, &tokens, 5));
        let error = relative_error(&actual, &expected);
        assert!(error < HALF_TOLERANCE, "{} is off by {error}", case.name);
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn random_shapes_conform() {
    let suite = Suite::new(&*FULL, F32_TOLERANCE);
    suite.forward_on_random_shapes(8);
    suite.decoding_on_random_shapes(8);
}

#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn small_limits_split_weights_passes_and_dispatches() {
    let suite = Suite::new(&*CRAMPED, F32_TOLERANCE);
    suite.evaluation_contract();
    for case in ["llama_odd", "llama_lora", "llama_tied", "llama_head_norms", "rope"] {
        suite.only(case).forward();
        suite.only(case).decoding();
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn a_sequence_past_the_buffer_limit_is_refused_with_the_most_that_fits() {
    let case = Case::new("long", Llama::ODD.program()).shaped(1, 65);
    let error = loss(&*CRAMPED, &case).unwrap_err().to_string();
    assert!(error.contains("64 tokens of this model, not 65"), "{error}");
    assert_same_loss(&*CRAMPED, &case.shaped(1, 64), 1e-5);
}

/// These sizes reach every tile of the product and of attention, and a second pass.
#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn large_tiles_and_long_rows_match_the_reference() {
    let heads = Heads::new(12, 4, 6);
    let llama = Llama { hidden: 450, layers: 1, heads, ..Llama::ODD };
    let case = Case::new("large", llama.program());
    assert_same_loss(&*FULL, &case.clone().shaped(43, 50), 1e-6);
    let tokens = random_tokens(2100, llama.vocabulary, 1);
    let small_tiles = logits(&*FULL, &case, &tokens, 300);
    assert!(relative_error(&logits(&*FULL, &case, &tokens, 2100), &small_tiles) < F32_TOLERANCE);
    assert_same_loss(&*FULL, &case.shaped(3, 330), 1e-6);
}

/// Each weight is a function of its index, so that the test holds no second copy of the table.
struct Table;

impl Table {
    const ROWS: usize = 151_936;
    const WIDTH: usize = 1024;

    fn row(row: usize) -> [f32; 8] {
        std::array::from_fn(|i| ((row * (2 * i + 1) + row / 61) % (53 + i)) as f32 / 256.0 - 0.125)
    }
}

impl Weights for Table {
    fn read(&self, _: ParamId, into: &mut [f32]) -> Result<()> {
        for (index, row) in into.chunks_mut(Self::WIDTH).enumerate() {
            row[Self::WIDTH - 8..].copy_from_slice(&Self::row(index));
        }
        Ok(())
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn an_embedding_larger_than_a_binding_is_looked_up_and_classified() {
    let ty = Type::Matrix(Table::ROWS, Table::WIDTH);
    let builder = Builder::new("same");
    let same = builder.finish(builder.input(Type::Activation(Table::WIDTH)).scale(1.0)).unwrap();
    let program = Program {
        logit_cap: None,
        params: vec![Param::new("table", ty, false)],
        functions: vec![same],
        embedding: ParamId(0),
        calls: vec![Call { name: "same".into(), function: 0, params: vec![], skips: vec![] }],
        classifier: ParamId(0),
        token_rows: None,
    };
    let options = GpuOptions { max_buffer_bytes: Some(128 << 20), ..GpuOptions::default() };
    let mut decoder =
        Gpu::with_options(&options).unwrap().load_decoder(&program, 1, &Table).unwrap();
    let (token, mut actual) = (Table::ROWS - 1, vec![0.0; Table::ROWS]);
    decoder.feed(&[token as u32], &mut actual).unwrap();
    let hidden = Table::row(token);
    let logit = |row| Table::row(row).iter().zip(hidden).map(|(w, x)| w * x).sum();
    assert!(actual == (0..Table::ROWS).map(logit).collect::<Vec<f32>>());
}

#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn a_residual_past_the_range_of_f16_is_carried() {
    let mut case = Case::new("loud", Llama::ODD.program());
    scale_weights(&mut case, "0.mlp.up", 1000.0);
    scale_weights(&mut case, "0.mlp.down", 1000.0);
    assert_same_loss(&*HALF, &case, HALF_TOLERANCE);
}

#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn numbers_that_the_gpu_cannot_hold_are_errors() {
    let mut case = Case::new("broken", Llama::ODD.program());
    scale_weights(&mut case, "1.mlp.up", 1e6);
    let error = loss(&*HALF, &case).unwrap_err().to_string();
    assert!(error.contains("layers.1.mlp.up has values too large"), "{error}");
    scale_weights(&mut case, "1.mlp.up", f32::NAN);
    assert!(matches!(loss(&*FULL, &case), Err(Error::Numeric(_))));
}

/// A driver may clamp what it converts to f16, which would give a wrong loss and no error.
#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn keys_and_values_past_the_range_of_f16_are_errors() {
    for weight in ["0.attention.k", "0.attention.v"] {
        let mut case = Case::new("loud", Llama::ODD.program());
        scale_weights(&mut case, weight, 1e5);
        let error = loss(&*HALF, &case).expect_err(weight).to_string();
        assert!(error.contains("keys or values overflow f16"), "{error}");
    }
}

/// With an identity for a classifier, the logits are the rounded row of the embedding.
#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn int8_rounding_is_exact_at_ties_and_past_the_ends() {
    const WIDTH: usize = 640;
    let builder = Builder::new("round");
    let y = builder.input(Type::Activation(WIDTH)).fake_quant(builder.input(Type::Vector(1)));
    let param = |name: &str, ty| Param::new(name, ty, false);
    let table = Type::Matrix(WIDTH, WIDTH);
    let program = Program {
        logit_cap: None,
        params: vec![param("x", table), param("identity", table), param("scale", Type::Vector(1))],
        functions: vec![builder.finish(y).unwrap()],
        embedding: ParamId(0),
        calls: vec![Call {
            name: "round".into(),
            function: 0,
            params: vec![ParamId(2)],
            skips: vec![],
        }],
        classifier: ParamId(1),
        token_rows: None,
    };
    let identity: Vec<f32> = (0..WIDTH * WIDTH).map(|i| f32::from(i % (WIDTH + 1) == 0)).collect();
    for scale in [1e-3, 31.75, 3.7, 6e4].map(int8::scale_for) {
        let row: Vec<f32> = (0..WIDTH).map(|i| (i as f32 - 320.0) / 2.0 * scale).collect();
        let weights = vec![row.repeat(WIDTH), identity.clone(), vec![scale]];
        let case = Case { weights, ..Case::new("round", program.clone()) };
        let expected: Vec<f32> = row.iter().map(|&x| int8::fake_quantize(x, scale)).collect();
        assert_eq!(logits(&*FULL, &case, &[0], 1), expected, "at scale {scale}");
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn training_is_refused_with_the_devices_that_can() {
    let case = Case::new("train", Llama::ODD.program());
    let workload = case.workload(Some(ADAMW));
    let error = HALF.load(&case.program, &workload, &case.weights).err().unwrap();
    assert!(matches!(&error, Error::Unsupported(message) if message.contains("--device ane, cpu")));
    assert!(matches!(HALF.plan(&case.program, &workload), Err(Error::Unsupported(_))));
}

#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn lavapipe_counts_as_software() {
    assert_eq!(HALF.is_software(), HALF.adapter().contains("llvmpipe"), "{}", HALF.adapter());
}

/// The keys and the values of each attention op, `[token, channel]`, by the interpreter.
fn reference_caches(case: &Case, tokens: &[u32]) -> Vec<Vec<f64>> {
    let weight = |id: &ParamId| case.weights[id.0].iter().map(|&x| x.into()).collect::<Vec<f64>>();
    let (table, width) = (weight(&case.program.embedding), case.program.width());
    let mut hidden: Vec<f64> =
        tokens.iter().flat_map(|&id| table[id as usize * width..][..width].to_vec()).collect();
    let (positions, mut caches) = ((0..tokens.len() as u32).collect::<Vec<_>>(), Vec::new());
    for call in &case.program.calls {
        let function = &case.program.functions[call.function];
        let inputs = [hidden].into_iter().chain(call.params.iter().map(weight)).collect();
        let mut wanted = function.outputs().to_vec();
        for node in function.nodes() {
            if let Op::Attention { k, v, .. } = node.op {
                wanted.extend([k, v]);
            }
        }
        let watched = function.extract("watched", function.inputs(), &wanted);
        let mut values = interpret::run(&watched, inputs, &positions);
        hidden = values.remove(0);
        caches.extend(values);
    }
    caches
}

#[test]
#[ignore = "needs a Vulkan or Metal adapter"]
fn prefill_hands_over_keys_and_values_channel_first() {
    const UNTOUCHED: u16 = 0xabcd;
    let (head_stride, channel_stride, Heads { key_value, size, .. }) =
        (1000, 160, Llama::ODD.heads);
    let case = Case::new("prefill", Llama { head_norms: true, ..Llama::ODD }.program());
    let tokens = random_tokens(131, Llama::ODD.vocabulary, 1);
    let mut decoder = HALF.load_decoder(&case.program, 200, &case.weights).unwrap();
    let mut actual = vec![0.0; Llama::ODD.vocabulary];
    decoder.feed(&[1, 2, 3], &mut actual).unwrap();

    let mut surfaces = vec![[vec![UNTOUCHED; 2000], vec![UNTOUCHED; 2000]]; 2];
    let mut caches: Vec<_> = surfaces
        .iter_mut()
        .map(|[keys, values]| KvCache { keys, values, head_stride, channel_stride })
        .collect();
    for (tokens, count) in [(&[1; 161][..], 2), (&tokens, 1)] {
        let refusal = decoder.prefill_into(tokens, &mut actual, &mut caches[..count]);
        assert!(matches!(refusal, Err(Error::Input(_))) && decoder.position(0) == 3);
    }
    decoder.prefill_into(&tokens, &mut actual, &mut caches).unwrap();
    assert_eq!(decoder.position(0), tokens.len());
    assert!(relative_error(&actual, &logits(&Reference, &case, &tokens, 131)) < HALF_TOLERANCE);

    for (surface, expected) in surfaces.iter_mut().flatten().zip(reference_caches(&case, &tokens)) {
        let take = |index: usize| {
            let (position, channel) = (index / (key_value * size), index % (key_value * size));
            let element = channel / size * head_stride + channel % size * channel_stride + position;
            f16::from_bits(std::mem::replace(&mut surface[element], UNTOUCHED)).to_f32()
        };
        let written: Vec<f32> = (0..expected.len()).map(take).collect();
        let expected: Vec<f32> = expected.iter().map(|&x| x as f32).collect();
        assert!(relative_error(&written, &expected) < HALF_TOLERANCE);
        assert!(surface.iter().all(|&bits| bits == UNTOUCHED));
    }
}
