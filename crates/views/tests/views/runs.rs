//! Made-up runs. Their times and watts were measured on nothing.

use anetrain_events::History;
use serde_json::{Value, json};

/// Text that a terminal or a browser would obey.
pub const HOSTILE: &str =
    "<script>alert(1)</script>\"'&amp;\x1b]0;title\x07\x1b[2J\r\u{9b}\u{202e}";

pub fn history(events: impl IntoIterator<Item = Value>) -> History {
    let mut history = History::default();
    events.into_iter().for_each(|event| history.record(serde_json::from_value(event).unwrap()));
    history
}

/// 120 of 200 steps, with every optional field.
pub fn events(simulated: bool) -> Vec<Value> {
    let part = |name, unit, flops| json!({"name": name, "unit": unit, "calls": 1, "flops": flops});
    let mut events = vec![json!({
        "event": "start", "total_steps": 200, "model": "tiny", "simulated": simulated,
        "parameters": 820_000, "trained_parameters": 820_000,
        "device": if simulated { "sim:m4" } else { "ane" },
        "settings": {"batch": 4, "lr": if simulated { 0.001 } else { 0.003 }, "data": "a.txt"},
        "placement": [
            part("embedding", "cpu", 0), part("attention", "ane", 30), part("ffn", "ane", 30),
            part("attention_backward", "ane", 15), part("ffn_backward", "ane", 15),
            part("classifier", "ane", 7), part("loss", "cpu", 3),
        ],
    })];
    for step in 1..=120 {
        let loss = 2.4 + 60.0 / f64::from(step + 19);
        events.push(json!({
            "event": "step", "step": step, "loss": loss, "grad_norm": loss / 4.0,
            "lr": 0.003 * (1.0 - f64::from(step) / 222.0), "tokens": 1024, "ms": 80.0,
            "loss_scale": 65536, "memory_bytes": 300 << 20,
            "phase_ms": {"forward": 24.0, "backward": 44.0, "optimizer": 8.0},
            "power": {"ane_watts": 2.5, "cpu_watts": 6.0, "joules_per_token": 0.00066},
        }));
        if step % 40 == 0 {
            events.push(json!({"event": "eval", "step": step, "loss": loss + 0.3, "tokens": 999}));
        }
    }
    events.push(json!({"event": "sample", "step": 120, "prompt": "Once", "text": " upon\na time"}));
    events
}

/// A run with `text` in every field that takes any.
pub fn saying(text: &str) -> History {
    history([
        json!({
            "event": "start", "total_steps": 2, "model": text, "device": text,
            "settings": {text: text}, "placement": [{"name": text, "unit": text, "flops": 1}],
        }),
        json!({
            "event": "step", "step": 1, "loss": 1, "grad_norm": 1, "lr": 1, "tokens": 1, "ms": 1,
            "phase_ms": {text: 1},
        }),
        json!({"event": "sample", "step": 1, "prompt": text, "text": text}),
        json!({"event": "notice", "message": text}),
        json!({"event": "end", "outcome": "failed", "error": text}),
    ])
}

/// Runs with nothing in them, or with numbers at the ends of their ranges.
pub fn extremes() -> Vec<History> {
    let start = |total: u64| json!({"event": "start", "total_steps": total});
    let step = |step: u64, value: Value, size: f64| {
        json!({
            "event": "step", "step": step, "loss": value, "grad_norm": value, "lr": size,
            "tokens": u64::MAX, "ms": size, "phase_ms": {"a": size, "b": -size},
        })
    };
    vec![
        history([]),
        history([start(0)]),
        history([step(1, json!(0), 0.0)]),
        history([start(1), step(1, json!(null), 1e-320), step(2, json!(1e308), 1e308)]),
        history([start(u64::MAX), step(1, json!(-3e38), -1.0), step(u64::MAX, json!(3e38), 1.0)]),
    ]
}

/// 20 steps of DPO.
pub fn aligning() -> History {
    let start = json!({"event": "start", "total_steps": 20, "model": "tiny", "device": "cpu"});
    let step = |step: u32| {
        json!({
            "event": "step", "step": step, "loss": 0.7, "grad_norm": 1, "lr": 0.1, "tokens": 9, "ms": 1,
            "margin": f64::from(step) / 16.0, "accuracy": 0.5,
        })
    };
    let eval = |step: u32, margin: f64, accuracy: f64| json!({"event": "eval", "step": step, "loss": 0.7, "tokens": 9, "margin": margin, "accuracy": accuracy});
    history(
        [start, eval(0, 0.0, 0.0)]
            .into_iter()
            .chain((1..=20).map(step))
            .chain([eval(20, 0.875, 0.75)]),
    )
}
