//! The library, and failures that the command line cannot be made to meet.

use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anetrain::diagnostics::{Checkpoint, automatic, over_driver};
use anetrain::events::{Event, Outcome};
use anetrain::{
    Device, DeviceKind, DeviceOptions, ErrorKind, Init, LoadOptions, Model, Ranks, SavedRun,
    TokenizeOptions, TrainOptions,
};
use anetrain_ane_sim::{Fault, Faulty, Simulator};
use anetrain_ane_sys::{Chip, Driver};

use crate::project::{Project, field};

pub fn model(project: &Project) -> Model {
    let mut options = LoadOptions::default();
    options.tokenizer = Some("bytes".into());
    Model::load_with(project.path("config.json"), &options).unwrap()
}

pub fn options(steps: u64) -> TrainOptions {
    let mut options = TrainOptions::default();
    (options.steps, options.seq, options.batch) = (Some(steps), Some(16), Some(2));
    (options.val_fraction, options.save_every) = (Some(0.0), Some(2));
    options
}

fn with_attention(model: Model) -> Model {
    let layer = model.with_layer("second_look", 1, |layer, x| {
        let project = |name, width| x.linear(layer.matrix(name, width, 16, Init::Random(0.3)));
        let (queries, keys) = (project("q", 16).rope(4, 100.0), project("k", 8).rope(4, 100.0));
        let seen = queries.attention(keys, project("v", 8), 4);
        x + seen.add_bias(layer.vector("bias", 16, Init::Constant(0.0))).scale(0.5)
    });
    layer.unwrap()
}

#[test]
fn a_custom_layer_trains_stops_and_resumes_alike_on_each_device() {
    let project = Project::new();
    let (model, data) = (with_attention(model(&project)), project.path("text.txt"));
    let losses = ["cpu", "sim"].map(|name| {
        let device = Device::new(name.parse().unwrap()).unwrap();
        let whole = format!("{name}-whole");
        model.train(&device, &data, project.path(&whole), &options(5), |_| {}).unwrap();

        let mut options = options(5);
        let stop_at_3 = |event: &Event| {
            let is_third = matches!(event, Event::Step(step) if step.step == 3);
            options.stop.fetch_or(is_third, Ordering::Relaxed);
        };
        let end = model.train(&device, &data, project.path(name), &options, stop_at_3).unwrap();
        assert_eq!((end.outcome, end.step), (Outcome::Interrupted, 3));
        (options.resume, options.stop) = (true, Arc::default());
        model.train(&device, &data, project.path(name), &options, |_| {}).unwrap();

        let weights = project.weights(name);
        assert!(weights == project.weights(&whole));
        assert!(weights["custom.1.second_look.bias"].iter().all(|&bias| bias != 0.0));
        field(&project.events(name), "step", "loss")
    });
    for (cpu, sim) in losses[0].iter().zip(&losses[1]) {
        assert!((sim / cpu - 1.0).abs() < 0.01, "{sim} against {cpu}");
    }
}

#[test]
fn a_layer_whose_shapes_do_not_fit_is_an_error() {
    let model = Model::load("tiny").unwrap();
    let wide = model
        .clone()
        .with_layer("wide", 0, |layer, x| x.linear(layer.matrix("w", 7, 9, Init::Constant(0.0))));
    assert!(wide.unwrap_err().to_string().contains("linear"));
    for size in [0, 3, 1000] {
        assert!(model.clone().with_layer("turn", 0, |_, x| x.rope(size, 100.0)).is_err());
        assert!(model.clone().with_layer("look", 0, |_, x| x.attention(x, x, size)).is_err());
    }
    assert!(model.with_layer("late", 99, |_, x| x + x).is_err());
}

#[test]
fn each_failure_has_its_kind() {
    let (project, cpu) = (Project::new(), Device::new(DeviceKind::CPU).unwrap());
    project.write("odd.jsonl", "{\"a\": 1}\n");
    let kind = |data: &str, out: &str, change: fn(&mut TrainOptions)| {
        let mut options = options(3);
        change(&mut options);
        let result =
            model(&project).train(&cpu, project.path(data), project.path(out), &options, |_| {});
        result.err().map(|error| error.kind())
    };
    assert_eq!(kind("text.txt", "run", |_| {}), None);
    assert_eq!(kind("text.txt", "run", |_| {}), Some(ErrorKind::Run));
    assert_eq!(kind("odd.jsonl", "a", |_| {}), Some(ErrorKind::Data));
    assert_eq!(kind("text.txt", "text.txt/b", |_| {}), Some(ErrorKind::Io));
    assert_eq!(kind("text.txt", "c", |it| it.batch = Some(0)), Some(ErrorKind::Options));
    assert_eq!(kind("text.txt", "d", |it| it.memory_limit = Some(1)), Some(ErrorKind::Memory));
    assert_eq!(kind("text.txt", "e", |it| it.lr = Some(1e38)), Some(ErrorKind::Numeric));
    assert_eq!(Model::load(project.path("odd.jsonl")).unwrap_err().kind(), ErrorKind::Model);
}

#[test]
fn options_from_json_give_the_run_that_the_flags_give_and_its_folder_resumes_it() {
    let project = Project::new();
    let flags = "--steps 4 --seq 16 --batch 2 --optimizer sgd --lr 0.05 --no-shuffle --lora-rank 2";
    project.result(&format!("train --model config.json --tokenizer bytes --data text.txt --device cpu --out flags {flags}"));
    let json = r#"{"steps": 4, "seq": 16, "batch": 2, "optimizer": "sgd", "lr": 0.05, "shuffle": false, "lora_rank": 2}"#;
    let mut options: TrainOptions = serde_json::from_str(json).unwrap();
    let (cpu, out) = (Device::new(DeviceKind::CPU).unwrap(), project.path("json"));
    let stop = |event: &Event| {
        _ = options.stop.fetch_or(matches!(event, Event::Step(_)), Ordering::Relaxed)
    };
    model(&project).train(&cpu, project.path("text.txt"), &out, &options, stop).unwrap();

    let saved = SavedRun::open(&out, &mut Ranks::alone()).unwrap();
    let (kind, device) = saved.device().unwrap();
    let device = Device::with_options(kind, &device).unwrap();
    options = TrainOptions::default();
    options.resume = true;
    saved.model(None, None).unwrap().train(&device, saved.data(), &out, &options, |_| {}).unwrap();
    let [flags, json] = ["flags", "json"].map(|run| field(&project.events(run), "step", "loss"));
    assert_eq!((json.len(), json), (4, flags));
}

#[test]
fn options_in_json_round_trip_and_a_misspelt_key_is_refused() {
    let parse = serde_json::from_str::<TrainOptions>;
    let options = parse(r#"{"lr": 0.5, "prompt_field": "q", "hold_out": "end"}"#).unwrap();
    let json = serde_json::to_string(&options).unwrap();
    let again: TrainOptions = serde_json::from_str(&json).unwrap();
    assert_eq!((again.lr, again.data.prompt_field.as_deref()), (Some(0.5), Some("q")));
    let error = parse(r#"{"lr": 0.5, "lora_rnak": 8}"#).unwrap_err().to_string();
    assert!(error.contains("unknown field `lora_rnak`"), "{error}");
}

#[test]
fn an_unknown_name_is_answered_with_the_known_ones() {
    let errors = [
        "x".parse::<anetrain::Quantization>().unwrap_err(),
        "x".parse::<anetrain::Optimizer>().unwrap_err(),
        "x".parse::<anetrain::AneForm>().unwrap_err().to_string(),
    ];
    let expected = [
        r#"unknown type "x"; use int8"#,
        r#"unknown optimizer "x"; use adamw, sgd or muon"#,
        r#"unknown form "x"; use auto, plain or packed"#,
    ];
    assert_eq!(errors, expected);
}

#[test]
fn tokenizing_refuses_held_out_data_that_a_split_would_leave_unread() {
    let project = Project::new();
    let mut options = TokenizeOptions::default();
    (options.data.split, options.valid) = (Some("train".into()), Some(project.path("text.txt")));
    let error = model(&project).tokenize(project.path("text.txt"), &options).unwrap_err();
    assert!(error.to_string().contains("--split or --valid"), "{error}");
}

/// Trains for `steps` on the Neural Engine device over `driver`.
fn train_on(
    driver: impl Driver + 'static,
    project: &Project,
    run: &str,
    steps: u64,
) -> anetrain::Result<()> {
    let out = project.path(run);
    let mut device = DeviceOptions::default();
    device.report_dir = Some(out.join("refused"));
    let device = over_driver(Arc::new(driver), "sim".parse()?, &device);
    model(project).train(&device, project.path("text.txt"), out, &options(steps), |_| {}).map(drop)
}

#[test]
fn a_device_that_fails_for_good_stops_the_run_and_keeps_the_checkpoint() {
    let (project, simulator) = (Project::new(), Simulator::new(Chip::M4));
    train_on(simulator.clone(), &project, "three", 3).unwrap();
    let fault = Fault::FailFrom(simulator.counters().evaluations + 2);
    let driver = Faulty::new(Arc::new(Simulator::new(Chip::M4)), fault);
    let error = train_on(driver, &project, "run", 9).unwrap_err().to_string();
    assert!(error.starts_with("step 4: ") && error.contains("step 2 is kept"), "{error}");
    assert_eq!(project.events("run").last().unwrap()["error"], error);
    let checkpoint = Checkpoint::open(Cursor::new(project.read("run/checkpoint"))).unwrap();
    assert_eq!(checkpoint.header.progress.step, 2);
}

#[test]
fn a_stall_stops_the_run_with_a_notice_and_loses_no_finished_step() {
    let (project, simulator) = (Project::new(), Simulator::new(Chip::M4));
    train_on(simulator.clone(), &project, "three", 3).unwrap();
    let fault = Fault::StallFrom(simulator.counters().evaluations + 2);
    let driver = Faulty::new(Arc::new(Simulator::new(Chip::M4)), fault);
    let error = train_on(driver.clone(), &project, "run", 9).unwrap_err();
    assert_eq!((error.kind(), driver.injected()), (ErrorKind::Stalled, 1));
    assert!(error.to_string().contains("step 3 is kept"), "{error}");
    let is_told = |event: &serde_json::Value| event["message"].to_string().contains("stalled");
    assert!(project.events("run").iter().any(is_told));
    assert_eq!(project.result("train --out run --resume")["step"], 9);
}

#[test]
fn auto_uses_the_cpu_and_names_the_process_that_has_the_engine() {
    let open = |fault| {
        let driver = Faulty::new(Arc::new(Simulator::new(Chip::M4)), fault);
        automatic(Ok(Arc::new(driver)), &DeviceOptions::default())
    };
    let device = open(Fault::InUse);
    assert_eq!(device.kind(), DeviceKind::CPU);
    assert!(device.notice().unwrap().contains("Using the CPU, as process 7 is using"));
    assert_eq!(open(Fault::Refuse).kind(), DeviceKind::ANE);
}

#[test]
fn a_pass_that_fails_midway_leaves_no_gradients_for_a_step() {
    let project = Project::new();
    let two_passes = |driver: Arc<dyn Driver>| {
        let device = over_driver(driver, DeviceKind::SIM, &DeviceOptions::default());
        let mut session = model(&project).session(&device, &options(1)).unwrap();
        let batch = session.batch(&[(&[5, 6, 7, 8], 1)]).unwrap();
        session.accumulate(&batch, 1.0).unwrap();
        let second = session.accumulate(&batch, 1.0);
        (session, second)
    };
    let simulator = Simulator::new(Chip::M4);
    two_passes(Arc::new(simulator.clone())).1.unwrap();
    let fault = Fault::FailFrom(simulator.counters().evaluations);
    let (mut session, second) =
        two_passes(Arc::new(Faulty::new(Arc::new(Simulator::new(Chip::M4)), fault)));
    assert_eq!(second.unwrap_err().kind(), ErrorKind::Device);
    assert!(session.step().unwrap_err().to_string().contains("needs a backward pass"));
}

#[test]
fn a_refused_program_is_told_once_and_saved_in_the_run() {
    let project = Project::new();
    let driver = Faulty::new(Arc::new(Simulator::new(Chip::M4)), Fault::Refuse);
    train_on(driver.only(|text| text.contains("softmax")), &project, "run", 3).unwrap();
    let events = project.events("run");
    let mut told: Vec<_> = events.iter().filter_map(|event| event["message"].as_str()).collect();
    told.retain(|message| message.contains("attention_forward"));
    assert_eq!(told.len(), 1, "{told:?}");
    assert!(std::fs::read_dir(project.path("run/refused")).unwrap().count() > 0);
}

#[test]
fn no_cut_or_changed_byte_of_a_checkpoint_goes_unnoticed() {
    let whole = include_bytes!("run-v1/checkpoint");
    assert!(Checkpoint::open(Cursor::new(whole)).is_ok());
    for at in (0..700).chain((700..whole.len()).step_by(97)) {
        let mut changed = whole.to_vec();
        changed[at] ^= 1 << (at % 8);
        assert!(Checkpoint::open(Cursor::new(changed)).is_err(), "byte {at}");
        assert!(Checkpoint::open(Cursor::new(&whole[..at])).is_err(), "length {at}");
    }
}
