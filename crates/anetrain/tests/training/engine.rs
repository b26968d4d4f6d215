//! `doctor`, the estimates of `plan`, and the benchmarks of MIL programs.

use serde_json::Value;

use crate::project::{Project, TRAIN, finish};

#[test]
fn doctor_runs_its_probes_on_a_simulated_chip_and_names_no_folder() {
    let project = Project::new();
    let report = project.result("doctor --device sim:m1");
    assert!(report["passed"] == true && report["simulated"] == true && report["differences"] == 0);
    let probes = report["probes"].as_array().unwrap();
    let verdicts = |rule| -> Vec<&Value> {
        probes.iter().filter(|it| it["rule"] == rule).map(|it| &it["device"]["verdict"]).collect()
    };
    assert_eq!(verdicts("R35"), ["right", "right", "wrong", "wrong"]);
    assert!(report["gradients"]["ane_flop_share"].as_f64().unwrap() > 0.9);
    // The simulator's time says nothing about which device is faster.
    assert!(report["speed"]["device_ms"].is_f64() && report["speed"]["faster"].is_null());
    let [measured, assumed] =
        ["estimated_ms", "estimated_m4_ms"].map(|key| report["speed"][key].as_f64().unwrap());
    assert!(report["cost_model"]["memory_bytes_per_second"].is_f64() && measured != assumed);
    assert!(!report.to_string().contains(project.path("").to_str().unwrap()));
}

#[test]
fn a_plan_labels_its_estimate_whose_parts_add_up() {
    let (project, command) = (Project::new(), "plan --model stories110m --batch 8 --seq 256");
    let plan = project.result(&format!("{command} --device sim"));
    let (total, estimate) = (plan["estimated_ms"].as_f64().unwrap(), &plan["estimate"]);
    let sum =
        |key| estimate[key].as_object().unwrap().values().flat_map(Value::as_f64).sum::<f64>();
    assert!(
        ["ms_by_program", "ms_by_kind"].iter().all(|&key| (sum(key) / total - 1.0).abs() < 1e-9)
    );
    assert!(2048e3 / total >= 5000.0, "{total} ms");
    let step = estimate["step_ms"].as_f64().unwrap();
    assert!(total < step && step < total + sum("host_ms_by_pass") / 2.0, "{estimate}");

    let (table, _) = finish(&mut project.command(&format!("{command} --device sim")), 0);
    assert!(table.contains("estimate for an M4. None was measured"), "{table}");
    assert!(project.result(&format!("{command} --device cpu"))["estimated_ms"].is_null());
}

#[test]
fn doctor_checks_and_times_the_cpu() {
    let (table, _) = finish(&mut Project::new().command("doctor --device cpu"), 0);
    for part in ["Neural Engine", "f64 interpreter: right", "A step of", "No problem found on cpu"]
    {
        assert!(table.contains(part), "{table}");
    }
}

#[test]
fn each_benchmark_checks_its_outputs_and_says_whose_times_it_gives() {
    let project = Project::new();
    for (bench, programs) in [("peak", 4), ("dispatch", 2), ("sram", 9), ("int8", 2)] {
        for (device, simulated) in [("sim", true), ("cpu", false)] {
            let report = project.result(&format!("bench {bench} --device {device}"));
            let rows = report["results"].as_array().unwrap();
            assert!(
                rows.iter().all(|row| row["checked"] == true && row["ms"].is_f64()),
                "{report}"
            );
            assert_eq!((rows.len(), &report["simulated"]), (programs, &Value::Bool(simulated)));
        }
    }
    let (table, _) = finish(&mut project.command("bench dispatch --device sim:m2"), 0);
    assert!(table.contains("not the hardware's"), "{table}");
    project.says("bench peak --device gpu", 1, &["--device sim"]);
}

#[test]
fn doctor_writes_one_report_with_the_measured_rule_and_the_benchmarks() {
    let project = Project::new();
    project.says("doctor --device sim:m6 --out text.txt", 1, &["not an earlier report"]);
    project.says("doctor --device sim:m6 --out absent/report.json", 1, &["does not exist"]);
    project.write("report.json", r#"{"anetrain": "0.1.0", "probes": []}"#);
    project.says("doctor --device sim:m6 --out report.json", 0, &["Wrote report.json"]);
    let report: Value = serde_json::from_slice(&project.read("report.json")).unwrap();
    assert_eq!(report["anetrain"], env!("CARGO_PKG_VERSION"));
    let benchmarks = report["benchmarks"].as_array().unwrap();
    assert!(benchmarks.len() == 4 && benchmarks.iter().all(|it| it["passed"] == true));
    for weights in ["constant", "run-time"] {
        let name = format!("4,096 small terms, with {weights} weights");
        let probe = report["probes"].as_array().unwrap().iter().find(|it| it["name"] == name);
        let error = probe.unwrap()["device"]["relative_error"].as_f64().unwrap();
        assert!((0.01..0.04).contains(&error), "{error}");
    }
}

#[test]
fn the_first_step_on_an_engine_reports_its_check_against_the_cpu() {
    let project = Project::new();
    project.says(&format!("{TRAIN} --steps 2 --device sim --out run"), 0, &["self-check: "]);
    let steps = project.events("run").into_iter().filter(|event| event["event"] == "step");
    let errors: Vec<_> = steps.map(|step| step["self_check_error"].as_f64()).collect();
    assert!(matches!(errors[..], [Some(1e-5..0.03), None]), "{errors:?}");
}

/// `cargo test --release -p anetrain --test training the_real_engine -- --ignored`
#[cfg(target_os = "macos")]
#[test]
#[ignore = "needs the Neural Engine to itself"]
fn the_real_engine_trains_as_the_cpu_does() {
    let project = Project::new();
    let [on_engine, on_cpu] = ["ane", "cpu"].map(|device| {
        let words = format!("{TRAIN} --steps 20 --device {device} --strict --out {device}");
        finish(project.command(&words).env_remove("ANETRAIN_ENGINE"), 0);
        crate::project::field(&project.events(device), "step", "loss")
    });
    assert_eq!(on_engine.len(), 20);
    assert!(on_engine.iter().zip(&on_cpu).all(|(a, b)| (a / b - 1.0).abs() < 0.01));
}
