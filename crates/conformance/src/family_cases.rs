//! The cases for what other families have beyond a Llama layer.

use anetrain_ir::{DeltaHeads, Expr, Fused, Heads, Param, ParamId, Rotation, Skip, Type};

use crate::Llama;
use crate::cases::{Case, VOCABULARY, WIDTH, case};
use crate::layers::{Layer, Params, assemble, rotation};

pub(crate) fn family_cases() -> Vec<Case> {
    let partial = Rotation { head_size: 9, ..rotation(4) };
    let mut capped = Case::new("logit_cap", Llama { layers: 1, ..Llama::ODD }.program());
    capped.program.logit_cap = Some(1.5);
    let mut capped_rows = crate::cases::token_rows(true).named("logit_cap_with_token_rows");
    capped_rows.program.logit_cap = Some(1.5);
    vec![
        case("rope_partial", |x, _| x.rope(&partial)),
        case("rope_with_gains", |x, _| {
            x.rope(&Rotation { gain: 0.7, far_gain: Some((0.3, 2)), ..partial.clone() })
        }),
        case("scale_by", |x, p| x.scale_by(p.scale("factor"))),
        case("silu", |x, p| Expr::fused(Fused::Silu, [p.linear("w", x, WIDTH).scale(2.0)])),
        case("geglu", |x, p| {
            Expr::fused(Fused::GeGlu, ["gate", "up"].map(|name| p.linear(name, x, WIDTH)))
        }),
        windowed("window_short", 3).shaped(2, 40),
        windowed("window_long", 45).shaped(1, 150).unpacked(),
        windowed("window_long_packed", 20).shaped(2, 100),
        convolution("conv", 4).shaped(2, 37),
        convolution("conv_one_tap", 1),
        convolution("conv_longer_than_a_row", 13),
        delta_rule("delta_rule", ODD_HEADS, -3.0).shaped(2, 70),
        delta_rule("delta_rule_one_chunk", ODD_HEADS, -1.0),
        delta_rule(
            "delta_rule_long_memory",
            DeltaHeads { key: 1, value: 1, key_size: 32, value_size: 40 },
            -6.0,
        )
        .shaped(1, 400)
        .unpacked(),
        delta_rule("delta_rule_short_memory", ODD_HEADS, 1.0).shaped(1, 45).unpacked(),
        hybrid().shaped(2, 40),
        capped,
        capped_rows,
        lookups("lookups"),
        lookups("lookups_alone_train").frozen(|name| !name.starts_with("table")),
    ]
}

const ODD_HEADS: DeltaHeads = DeltaHeads { key: 2, value: 4, key_size: 5, value_size: 19 };

fn attend<'b>(x: Expr<'b>, p: &Params<'b>, window: usize) -> Expr<'b> {
    let heads = Heads { window: Some(window), ..Heads::new(4, 2, 8) };
    let turn = Rotation { head_size: heads.size, ..rotation(4) };
    let q = p.linear("q", x, 32).scale(1.5).rope(&turn);
    let [k, v] = ["k", "v"].map(|name| p.linear(name, x, 16));
    p.linear("o", q.attention(k.rope(&turn), v, heads), WIDTH)
}

/// Attention with a window and partial RoPE.
pub fn windowed(name: &str, window: usize) -> Case {
    case(name, |x, p| attend(x, p, window))
}

fn convolution(name: &str, taps: usize) -> Case {
    case(name, |x, p| x.conv(p.matrix("taps", WIDTH, taps)))
}

fn recall<'b>(x: Expr<'b>, p: &Params<'b>, heads: DeltaHeads, step: f32) -> Expr<'b> {
    let names = ["q", "k", "v", "step", "log_rate", "strength"];
    let [q, k, v, steps, log_rate, strength] =
        std::array::from_fn(|at| p.linear(names[at], x, heads.widths()[at]));
    // The gain is at most 1, as the rule asks.
    let gain = p.vector("gain", heads.key_size).scale(0.6);
    let [q, k] = [q, k].map(|x| x.rms_norm(gain, 1e-6));
    let steps = steps.add_bias(p.vector("offset", heads.value).scale(step));
    let recalled = Expr::delta_rule([q, k, v, steps, log_rate.scale(0.5), strength], heads);
    p.linear("o", recalled.scale(heads.key_size as f32), WIDTH)
}

/// The delta rule between two products. A more negative `step` decays more slowly.
pub fn delta_rule(name: &str, heads: DeltaHeads, step: f32) -> Case {
    case(name, |x, p| recall(x, p, heads, step))
}

/// Two calls of one function, each with a table of its own.
fn lookups(name: &str) -> Case {
    const SIZE: usize = 7;
    let layer = Layer::new("reader", WIDTH, |x, p| {
        let w = p.matrix("w", WIDTH, SIZE);
        x + p.skipped(SIZE).linear(w)
    });
    let mut program =
        assemble(VOCABULARY, false, vec![layer], ["first", "last"].map(|name| (name.into(), 0)));
    for (index, call) in program.calls.iter_mut().enumerate() {
        call.skips.push(Skip::Lookup(ParamId(program.params.len())));
        program.params.push(Param::new(
            format!("table_{index}"),
            Type::Matrix(VOCABULARY, SIZE),
            true,
        ));
    }
    Case::new(name, program)
}

/// Each kind of state that a decoder keeps, in one model.
pub(crate) fn hybrid() -> Case {
    let layers = vec![
        Layer::new("conv", WIDTH, |x, p| x + x.conv(p.matrix("taps", WIDTH, 3))),
        Layer::new("delta", WIDTH, |x, p| x + recall(x, p, ODD_HEADS, -3.0)),
        Layer::new("window", WIDTH, |x, p| x + attend(x, p, 5)),
    ];
    let calls = [0, 1, 2, 1]
        .into_iter()
        .enumerate()
        .map(|(index, layer)| (format!("layer_{index}"), layer));
    Case::new("hybrid", assemble(VOCABULARY, false, layers, calls))
}
