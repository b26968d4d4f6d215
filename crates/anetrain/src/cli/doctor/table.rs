//! `doctor`'s report as plain text.

use anetrain_cost::CostModel;
use anetrain_probes::training::GradientCheck;
use anetrain_probes::{Finding, Observation, Verdict};

use super::report::{Attempt, Engine, Gradients, Machine, Report, Speed};

pub fn render(report: &Report) -> String {
    let sections = [
        machine(report),
        selectors(&report.neural_engine),
        probes(report),
        gradients(&report.device, &report.gradients),
        report.cost_model.as_ref().map(|it| cost_model(report, it)).unwrap_or_default(),
        report.speed.as_ref().map(|it| speed(report, it)).unwrap_or_default(),
        conclusion(report),
    ];
    let written = sections.iter().filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n"));
    written.collect::<Vec<_>>().join("\n\n")
}

fn machine(report: &Report) -> Vec<String> {
    let Machine { chip, architecture, os, cores, threads, memory_bytes } = &report.machine;
    let Engine { reason, rules, device_info, .. } = &report.neural_engine;
    let gib = *memory_bytes as f64 / f64::from(1 << 30);
    let engine = match rules {
        Some(rules) => format!("found; the rules of {rules} apply"),
        None => format!("none: {}", reason.as_deref().unwrap_or_default()),
    };
    let mut lines = vec![
        format!("anetrain {}", report.anetrain),
        format!("Chip           {chip} ({architecture})"),
        format!("Cores          {cores}, with {threads} in use and {gib:.1} GiB of memory"),
        format!("OS             {os}"),
        format!("Neural Engine  {engine}"),
    ];
    for (name, value) in device_info {
        lines.push(format!("               {name} {}", value.as_str().unwrap_or_default()));
    }
    lines.push(format!("Under test     {}", report.device));
    lines
}

fn selectors(engine: &Engine) -> Vec<String> {
    let lines = engine.selectors.iter().map(|selector| {
        let state = match (&selector.encoding, selector.usable, selector.required) {
            (Some(_), true, _) => "ok",
            (Some(_), false, _) => "CHANGED",
            (None, _, true) => "MISSING",
            (None, _, false) => "absent",
        };
        let encoding = selector.encoding.as_deref().unwrap_or_default();
        format!("{state:<8} {}  {encoding}", selector.name)
    });
    lines.collect()
}

fn probes(report: &Report) -> Vec<String> {
    let mut lines = Vec::new();
    for group in report.probes.chunk_by(|a, b| a.relied_on == b.relied_on) {
        let title = if group[0].relied_on { "What we rely on" } else { "What we avoid" };
        let gap = if lines.is_empty() { "" } else { "\n" };
        lines.push(format!("{gap}Rule {title:<52} {:<9} simulator", report.device));
        lines.extend(group.iter().flat_map(probe));
    }
    lines
}

fn probe(finding: &Finding) -> Vec<String> {
    let Finding { rule, name, device, simulator, differs, .. } = finding;
    let word = |it: &Observation| format!("{:?}", it.verdict).to_lowercase();
    let mark = if *differs { "DIFFERS" } else { "" };
    let row = format!("{rule:<4} {name:<52} {:<9} {:<9} {mark}", word(device), word(simulator));
    let mut lines = vec![row.trim_end().to_owned()];
    lines.extend(device.detail.iter().map(|detail| format!("       {detail}")));
    if *differs {
        lines.extend(simulator.detail.iter().map(|detail| format!("       simulator: {detail}")));
    }
    lines
}

fn gradients(device: &str, Gradients { against, result }: &Gradients) -> Vec<String> {
    let title = format!("Gradients on {device} against {against}");
    let check = match result {
        Attempt::Done(check) => check,
        Attempt::Failed { error } => return vec![format!("{title}: FAILED: {error}")],
    };
    let GradientCheck { worst_error, worst, tolerance, .. } = check;
    let mut lines = vec![
        format!("{title}: {}", if check.passed { "right" } else { "WRONG" }),
        format!("  worst {worst_error:.1e}, in {worst}; the limit is {tolerance:.0e}"),
    ];
    if !["cpu", "gpu"].contains(&device) {
        lines.push(format!("  {:.1}% of the arithmetic ran as MIL", 100.0 * check.ane_flop_share));
    }
    lines.extend(check.notices.iter().map(|notice| format!("  {notice}")));
    lines
}

fn cost_model(report: &Report, measured: &Attempt<CostModel>) -> Vec<String> {
    let measured = match measured {
        Attempt::Done(model) => model,
        Attempt::Failed { error } => {
            return vec![format!("The cost model's constants were not measured: {error}")];
        }
    };
    let row = |name: &str, unit: &str, of: fn(&CostModel) -> f64| {
        format!("  {name:<18} {:>9.3} {:>9.3} {unit}", of(measured), of(&CostModel::CENTRAL))
    };
    let label = if report.simulated { " (the simulator's, not the hardware's)" } else { "" };
    vec![
        format!("The cost model's constants{label}"),
        format!("  {:<18} {:>9} {:>9}", "", "measured", "assumed"),
        row("a call", "ms", |it| it.call_seconds * 1e3),
        row("products", "TFLOPS", |it| it.flops_per_second / 1e12),
        row("main memory", "GB/s", |it| it.memory_bytes_per_second / 1e9),
        row("on the chip", "GB/s", |it| it.on_chip_bytes_per_second / 1e9),
        row("a copy on the host", "GB/s", |it| it.host_bytes_per_second / 1e9),
        format!("  {:<18} {:>9} {:>9}", "ops fuse", measured.fuses, CostModel::CENTRAL.fuses),
    ]
}

fn speed(report: &Report, speed: &Attempt<Speed>) -> Vec<String> {
    let Speed { model, batch, seq, cpu_ms, device_ms, estimated_ms, estimated_m4_ms, faster } =
        match speed {
            Attempt::Done(speed) => speed,
            Attempt::Failed { error } => return vec![format!("Timing a step FAILED: {error}")],
        };
    let label = if report.simulated { " (the simulator's time, not the hardware's)" } else { "" };
    let mut lines =
        vec![format!("A step of {model} at {batch} x {seq}"), format!("  cpu {cpu_ms:.1} ms")];
    lines.extend(device_ms.map(|ms| format!("  {} {ms:.1} ms{label}", report.device)));
    lines.extend(
        estimated_ms.map(|ms| format!("  estimated {ms:.1} ms, with the measured constants")),
    );
    lines.extend(
        estimated_m4_ms.map(|ms| format!("  estimated {ms:.1} ms, with those assumed for an M4")),
    );
    let advice = faster.as_ref().map(|name| format!("  --device {name} is faster at this size."));
    lines.extend(advice);
    lines
}

fn conclusion(report: &Report) -> Vec<String> {
    let device = &report.device;
    let mut lines = vec![if report.passed {
        format!("No problem found on {device}.")
    } else {
        format!(
            "Problems found on {device}. Please send us the report of `anetrain doctor --out FILE`."
        )
    }];
    let skipped = |it: &&Finding| it.relied_on && it.device.verdict == Verdict::Skipped;
    if let count @ 1.. = report.probes.iter().filter(skipped).count() {
        lines.push(format!("{count} of the probes that we rely on did not run."));
    }
    if let count @ 1.. = report.differences {
        lines.push(format!(
            "The simulator is mistaken on {count} of the probes. Your report can correct it."
        ));
    }
    if report.probes.is_empty() {
        let hint = "`anetrain doctor --device sim:m1` runs the hardware probes on the simulator.";
        lines.push(hint.into());
    }
    lines
}
