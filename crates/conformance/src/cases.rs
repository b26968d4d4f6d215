//! The programs that every device must get right.
//!
//! A layer adds its input back only where that is the point, so that nothing dilutes an error.

use anetrain_ir::{
    Affine, Batch, Expr, Float, Fused, Heads, Op, Optimizer, Param, ParamId, Program, Skip,
    Storage, TokenRows, Type, Workload,
};

use crate::family_cases::family_cases;
use crate::layers::{Layer, Params, assemble, rotation};
use crate::random::{generator, uniform};
use crate::{Llama, packed_batch, random_weights, whole_batch};

pub(crate) const WIDTH: usize = 18;
pub(crate) const VOCABULARY: usize = 37;

/// A program with its weights and the shape of its batches.
#[derive(Clone, Debug)]
pub struct Case {
    /// Names the case in failures.
    pub name: String,
    /// The model.
    pub program: Program,
    /// A value for each of its parameters.
    pub weights: Vec<Vec<f32>>,
    /// Rows in a batch.
    pub rows: usize,
    /// Tokens in a row.
    pub seq: usize,
    /// Whether rows hold several examples, and tokens with no target.
    pub packed: bool,
}

impl Case {
    /// Random weights, and packed batches of 2 rows of 11 tokens.
    pub fn new(name: &str, program: Program) -> Self {
        let weights = random_weights(&program, 1);
        Self { name: name.into(), program, weights, rows: 2, seq: 11, packed: true }
    }

    /// The same case on batches of another shape.
    pub fn shaped(self, rows: usize, seq: usize) -> Self {
        Self { rows, seq, ..self }
    }

    /// The case's workload, with no recomputation.
    pub fn workload(&self, optimizer: Option<Optimizer>) -> Workload {
        Workload { batch: self.rows, seq: self.seq, optimizer, recompute: false }
    }

    /// A batch that fits the workload.
    pub fn batch(&self, seed: u64) -> Batch {
        let draw = if self.packed { packed_batch } else { whole_batch };
        draw(self.rows, self.seq, self.program.vocabulary(), seed)
    }

    pub(crate) fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    pub(crate) fn unpacked(self) -> Self {
        Self { packed: false, ..self }
    }

    pub(crate) fn frozen(mut self, freezes: impl Fn(&str) -> bool) -> Self {
        self.program.params.iter_mut().for_each(|param| param.trainable &= !freezes(&param.name));
        self
    }

    fn weight(&mut self, name: &str) -> &mut Vec<f32> {
        let index = self.program.params.iter().position(|param| param.name == name);
        &mut self.weights[index.expect("a parameter of the case")]
    }
}

/// Every case: single ops first, then whole models.
pub fn cases() -> Vec<Case> {
    [single_ops(), attentions(), quantized(), family_cases(), models()].concat()
}

pub(crate) fn case(
    name: &str,
    body: impl for<'b> FnOnce(Expr<'b>, &Params<'b>) -> Expr<'b>,
) -> Case {
    let layers = vec![Layer::new(name, WIDTH, body)];
    Case::new(name, assemble(VOCABULARY, false, layers, [("layer".into(), 0)]))
}

fn single_ops() -> Vec<Case> {
    vec![
        case("add", |x, p| x + p.linear("w", x, WIDTH)),
        case("mul", |x, p| x * p.linear("w", x, WIDTH)),
        case("same_operand_twice", |x, _| (x * x + (x + x)).scale(0.5)),
        case("scale", |x, _| x.scale(-1.7)),
        case("add_bias", |x, p| x.add_bias(p.vector("bias", WIDTH))),
        case("linear_square", |x, p| p.linear("w", x, WIDTH)),
        case("linear_oblong", |x, p| p.linear("down", p.linear("up", x, 71), WIDTH)),
        case("linear_shared_weight", |x, p| {
            let w = p.matrix("w", WIDTH, WIDTH);
            x.linear(w).linear(w)
        }),
        case("matmul", |x, p| x.linear(p.matrix("b", WIDTH, 5).matmul(p.matrix("a", 5, WIDTH)))),
        transposed_matmul(true, false),
        transposed_matmul(false, true),
        transposed_matmul(true, true),
        case("weight_arithmetic", |x, p| {
            let [a, b] = ["a", "b"].map(|name| p.matrix(name, WIDTH, WIDTH));
            let [c, d] = ["c", "d"].map(|name| p.vector(name, WIDTH));
            x.rms_norm((c * d + c).scale(0.5), 1e-5).linear((a * b).scale(3.0) + a)
        }),
        case("rms_norm", |x, p| x.rms_norm(p.vector("gain", WIDTH), 1e-5)),
        case("rms_norm_large_epsilon", |x, p| x.rms_norm(p.vector("gain", WIDTH), 0.75)),
        case("rms_norm_per_head", |x, p| x.rms_norm(p.vector("gain", 6), 1e-6)),
        // The squares of these inputs are past fp16's largest number.
        case("rms_norm_large_input", |x, p| x.scale(900.0).rms_norm(p.vector("gain", WIDTH), 1e-5)),
        case("rope", |x, _| x.rope(&rotation(6))),
        case("rope_inverse", |x, _| {
            Expr::apply([x], |[x]| Op::Rope { x, rotation: rotation(6), inverse: true })
        }),
        case("glu", |x, p| x.glu(p.linear("gate", x, WIDTH).scale(3.0))),
        case("swiglu", |x, p| p.linear("gate", x, WIDTH).swiglu(p.linear("up", x, WIDTH))),
        case("gelu", |x, p| Expr::fused(Fused::Gelu, [p.linear("w", x, WIDTH).scale(2.0)])),
        case("gelu_saturated", |x, _| Expr::fused(Fused::Gelu, [x.scale(40.0)]).scale(0.05)),
        case("swiglu_saturated", |x, _| x.scale(70.0).swiglu(x).scale(0.02)),
    ]
}

fn transposed_matmul(transpose_a: bool, transpose_b: bool) -> Case {
    case(&format!("matmul_transposed_{transpose_a}_{transpose_b}"), |x, p| {
        let matrix = |name, is_wide| {
            if is_wide { p.matrix(name, 7, WIDTH) } else { p.matrix(name, WIDTH, 7) }
        };
        let operands = [matrix("a", transpose_a), matrix("b", !transpose_b)];
        x.linear(Expr::apply(operands, |[a, b]| Op::MatMul { a, b, transpose_a, transpose_b }))
    })
}

fn attentions() -> Vec<Case> {
    let attention = |name: &str, query, key_value, size| {
        case(name, |x, p| {
            // Scores of this size make the weights uneven, so that the keys matter.
            let q = p.linear("q", x, query * size).scale(1.5);
            let [k, v] = ["k", "v"].map(|name| p.linear(name, x, key_value * size));
            p.linear("o", q.attention(k, v, Heads::new(query, key_value, size)), WIDTH)
        })
    };
    vec![
        attention("attention_plain", 3, 3, 6).unpacked(),
        attention("attention_grouped", 6, 2, 5),
        attention("attention_one_key_head", 4, 1, 8),
        attention("attention_wide_heads", 2, 1, 128).shaped(1, 19),
        attention("attention_long", 2, 1, 16).shaped(1, 150).unpacked(),
        attention("attention_long_packed", 2, 2, 8).shaped(2, 100),
    ]
}

/// Moves each value to within 0.3 steps of the grid. Two precisions then round it the same way,
/// while a device that does not round at all is still far off.
fn keep_off_ties(values: &mut [f32], scale: f32) {
    let offsets = uniform(&mut generator(2), values.len(), 0.0, 0.3);
    for (value, offset) in values.iter_mut().zip(offsets) {
        *value = ((*value / scale).round() + offset) * scale;
    }
}

fn quantized() -> Vec<Case> {
    let activations = |name: &str, scale: f32| {
        let mut case = case(name, |x, p| p.linear("w", x.fake_quant(p.scale("scale")), WIDTH));
        case.weight("layer.scale")[0] = scale;
        keep_off_ties(case.weight("embedding"), scale);
        case
    };
    vec![
        activations("fake_quant_activations", 7.0 / 8.0),
        activations("fake_quant_clamped", 7.0 / 1024.0),
        quantized_adapter(),
        quantized_product(),
    ]
}

/// A frozen weight and its adapter, rounded after they are merged.
fn quantized_adapter() -> Case {
    const RANK: usize = 3;
    const SCALE: f32 = 7.0 / 32.0;
    let mut case = case("fake_quant_merged_weight", |x, p| {
        let change = p.matrix("b", WIDTH, RANK).matmul(p.matrix("a", RANK, WIDTH)).scale(0.5);
        x.linear((p.matrix("w", WIDTH, WIDTH) + change).fake_quant(p.scale("scale")))
    });
    case.weight("layer.scale")[0] = SCALE;
    let (a, b) = (case.weight("layer.a").clone(), case.weight("layer.b").clone());
    let weight = case.weight("layer.w");
    keep_off_ties(weight, SCALE);
    for (index, value) in weight.iter_mut().enumerate() {
        let (row, column) = (index / WIDTH, index % WIDTH);
        *value -= 0.5 * (0..RANK).map(|r| b[row * RANK + r] * a[r * WIDTH + column]).sum::<f32>();
    }
    case.frozen(|name| name == "layer.w")
}

/// Both operands and the result are rounded. The products are multiples of 1/16, so on a grid of
/// 5/16 none comes within a tenth of a step of a tie.
fn quantized_product() -> Case {
    let mut case = case("fake_quant_product", |x, p| {
        let w = p.matrix("w", WIDTH, WIDTH).fake_quant(p.scale("w_scale"));
        x.fake_quant(p.scale("x_scale")).linear(w).fake_quant(p.scale("y_scale"))
    });
    case.weight("layer.x_scale")[0] = 0.5;
    case.weight("layer.w_scale")[0] = 0.125;
    case.weight("layer.y_scale")[0] = 5.0 / 16.0;
    keep_off_ties(case.weight("embedding"), 0.5);
    keep_off_ties(case.weight("layer.w"), 0.125);
    case
}

fn models() -> Vec<Case> {
    let llama = |name: &str, llama: Llama| Case::new(name, llama.program());
    let odd = Llama::ODD;
    vec![
        llama("llama_odd", odd).shaped(3, 13),
        llama("llama_aligned", Llama::ALIGNED).shaped(2, 32).unpacked(),
        llama("llama_tied", Llama { tied: true, ..odd }),
        llama("llama_biases", Llama { biases: true, ..odd }),
        llama("llama_head_norms", Llama { head_norms: true, ..odd }),
        llama("llama_lora", Llama { lora: Some(3), tied: true, ..odd }),
        llama("llama_large_vocabulary", Llama { vocabulary: 2311, layers: 1, ..odd }),
        llama("llama_one_token", odd).shaped(1, 1),
        llama("llama_frozen_tables", odd).frozen(|name| !name.contains('.')),
        llama("llama_frozen_gains_and_keys", odd)
            .frozen(|name| name.ends_with("gain") || name.ends_with(".k")),
        llama("llama_only_classifier_trains", odd).frozen(|name| name != "classifier"),
        llama("llama_only_embedding_trains", odd).frozen(|name| name != "embedding"),
        shared_layers(),
        skipping_layers(),
        skipping_layers()
            .named("skips_from_frozen_layers")
            .frozen(|name| name == "embedding" || name.starts_with("first")),
        stored_in(Float::F16),
        stored_in(Float::Bf16),
        stored_in_groups("stored_in_groups", false),
        stored_in_groups("stored_in_groups_and_tied", true),
        token_rows(true),
        token_rows(false),
        token_rows(true).named("token_rows_alone").frozen(|name| !name.ends_with("rows")),
    ]
}

/// An adapter, and rows of the frozen tables that train beside it. There are more of them than a
/// vector has lanes, and a batch has tokens and targets both among them and not.
pub(crate) fn token_rows(tied: bool) -> Case {
    let llama = Llama { lora: Some(2), layers: 1, tied, ..Llama::ODD };
    let ids = (0..llama.vocabulary as u32).filter(|id| id % 3 == 1).collect();
    let name = if tied { "token_rows_tied" } else { "token_rows_untied" };
    Case::new(name, with_token_rows(llama.program(), ids))
}

/// Makes these rows of a program's frozen tables train.
pub fn with_token_rows(mut program: Program, ids: Vec<u32>) -> Program {
    let (ty, is_tied) =
        (Type::Matrix(ids.len(), program.width()), program.embedding == program.classifier);
    let mut declare = |name| {
        program.params.push(Param::new(name, ty, true));
        ParamId(program.params.len() - 1)
    };
    let embedding = declare("embedding_rows");
    let classifier = if is_tied { embedding } else { declare("classifier_rows") };
    let token_rows = Some(TokenRows { ids, embedding, classifier, adam_rate_factor: 1.5 });
    Program { token_rows, ..program }
}

/// One layer's parameters serve two calls, so their gradients are sums.
pub(crate) fn shared_layers() -> Case {
    let mut program = Llama { layers: 1, tied: true, ..Llama::ODD }.program();
    let mut again = program.calls[0].clone();
    again.name = "again".into();
    program.calls.insert(2, again);
    Case::new("llama_shared_layer", program)
}

/// Layers that differ, of which the later ones read the first one's keys and the embedding.
fn skipping_layers() -> Case {
    let heads = Heads::new(3, 1, 6);
    let maker = Layer::with_outputs("maker", WIDTH, |x, p| {
        vec![p.linear("w", x, WIDTH), p.linear("keys", x, heads.size)]
    });
    let reader = Layer::new("reader", WIDTH, |x, p| {
        let q = p.linear("q", x, WIDTH);
        let (keys, embedded) = (p.skipped(heads.size), p.skipped(WIDTH));
        q.attention(keys, keys, heads) + embedded.scale(0.5)
    });
    let calls =
        [("first", 0), ("middle", 1), ("last", 1)].map(|(name, layer)| (name.into(), layer));
    let mut program = assemble(VOCABULARY, false, vec![maker, reader], calls);
    for call in &mut program.calls[1..] {
        call.skips = vec![Skip::Output { call: 0, output: 1 }, Skip::Embedding];
    }
    Case::new("skips", program)
}

/// An adapter on frozen weights that are kept in two bytes.
fn stored_in(storage: Float) -> Case {
    let program = Llama { lora: Some(2), layers: 1, width: 26, ..Llama::ODD }.program();
    let mut case = Case::new(&format!("stored_in_{}", storage.name()), program);
    for (param, values) in case.program.params.iter_mut().zip(&mut case.weights) {
        if !param.trainable && param.fits(Storage::Float(storage)) {
            param.storage = Storage::Float(storage);
            // Both types hold the multiples of 1/64 that are under 4.
            values.iter_mut().for_each(|value| *value = (*value * 64.0).round() / 64.0);
        }
    }
    case
}

/// An adapter with token rows on quantised weights. Three layers make the engine reuse its surfaces.
fn stored_in_groups(name: &str, tied: bool) -> Case {
    let program =
        Llama { lora: Some(2), layers: 3, tied, vocabulary: 75, ..Llama::ALIGNED }.program();
    let mut case = Case::new(name, with_token_rows(program, vec![1, 40, 74]));
    let frozen =
        case.program.params.iter_mut().zip(&mut case.weights).filter(|(param, _)| !param.trainable);
    for (index, (param, values)) in frozen.enumerate() {
        let bits = [4, 8, 4, 3, 8, 6, 4][index % 7];
        let storage = Storage::Affine(Affine { bits, group: 32, float: Float::Bf16 });
        if param.fits(storage) {
            param.storage = storage;
            // Each group spans all of its codes, in steps that bf16 holds, so packing changes nothing.
            let half = (1 << (bits - 1)) as f32;
            values.iter_mut().for_each(|value| {
                *value = (*value * 4.0 * half).round().clamp(-half, half - 1.0) / (4.0 * half)
            });
            values.chunks_mut(32).for_each(|group| {
                group[..2].copy_from_slice(&[-0.25, (half - 1.0) / (4.0 * half)])
            });
        }
    }
    case
}
