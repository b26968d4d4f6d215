//! `doctor`, and the benchmarks of MIL programs.

use serde_json::Value;

use crate::project::{Project, finish};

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
    assert!(!report.to_string().contains(project.path("").to_str().unwrap()));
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
