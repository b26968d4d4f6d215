//! A model that its caller trains step by step.

use anetrain::{Batch, Device, DeviceKind, ErrorKind, Model, Session};

use crate::library::{model, options};
use crate::project::Project;

const SEQ: usize = 16;

fn start(model: &Model, device: &str, lora_rank: Option<usize>) -> Session {
    let mut options = options(20);
    (options.lr, options.lora_rank) = (Some(0.01), lora_rank);
    model.session(&Device::new(device.parse().unwrap()).unwrap(), &options).unwrap()
}

/// A good answer to a question, then a bad one.
fn pair(model: &Model, session: &Session) -> Batch {
    let [good, bad] = ["1 + 1 = two", "1 + 1 = ten"].map(|text| model.encode(text).unwrap());
    session.batch(&[(&good, 8), (&bad, 8)]).unwrap()
}

fn margin(scores: &[f64]) -> f64 {
    scores[..SEQ].iter().sum::<f64>() - scores[SEQ..].iter().sum::<f64>()
}

#[test]
fn a_preference_loss_trains_on_another_thread_and_its_saved_weights_score_alike() {
    let project = Project::new();
    let model = model(&project);
    for device in ["cpu", "sim"] {
        let mut session = start(&model, device, None);
        let batch = pair(&model, &session);
        let before = margin(session.score(&batch).unwrap());
        let train = move || {
            for _ in 0..20 {
                // The loss is `-ln sigmoid(margin)`.
                let slope = 1.0 / (1.0 + margin(session.forward(&batch).unwrap()).exp()) as f32;
                session.backward(&[[slope; SEQ], [-slope; SEQ]].concat()).unwrap();
                session.step().unwrap();
            }
            (session, batch)
        };
        let (mut session, batch) = std::thread::spawn(train).join().unwrap();
        let after = margin(session.score(&batch).unwrap());
        assert!(after > before + 3.0, "{device}: from {before} to {after}");

        session.save(project.path(device)).unwrap();
        let saved = Model::load(project.path(device)).unwrap();
        let loaded = margin(start(&saved, "cpu", None).score(&batch).unwrap());
        assert!((loaded / after - 1.0).abs() < 0.01, "{device}: {loaded} against {after}");
    }
}

#[test]
fn an_adapter_is_saved_with_its_base_and_both_ways_of_making_the_passes_agree() {
    let project = Project::new();
    start(&model(&project), "cpu", None).save(project.path("base")).unwrap();
    let base = Model::load(project.path("base")).unwrap();
    let [mut apart, mut together] = [(); 2].map(|()| start(&base, "cpu", Some(2)));
    let batch = pair(&base, &apart);
    for _ in 0..3 {
        apart.forward(&batch).unwrap();
        apart.backward(&[0.25; 2 * SEQ]).unwrap();
        together.accumulate(&batch, 0.25).unwrap();
        let [apart, together] = [&mut apart, &mut together].map(|it| it.step().unwrap());
        assert_eq!((apart.tokens, together.tokens), (6, 6));
        assert!((apart.loss / together.loss - 1.0).abs() < 1e-5);
        assert!((apart.grad_norm / together.grad_norm - 1.0).abs() < 1e-4);
    }
    apart.save(project.path("adapter")).unwrap();
    assert!(project.path("adapter/adapter_model.safetensors").exists());
    let mut loaded = start(&Model::load(project.path("adapter")).unwrap(), "cpu", Some(2));
    assert!(
        (margin(loaded.score(&batch).unwrap()) - margin(apart.score(&batch).unwrap())).abs() < 1e-4
    );
}

#[test]
fn a_step_that_is_not_finite_leaves_no_trace() {
    let model = model(&Project::new());
    let [mut hurt, mut whole] = [(); 2].map(|()| start(&model, "cpu", None));
    let batch = pair(&model, &hurt);
    hurt.accumulate(&batch, f32::MAX).unwrap();
    assert_eq!(hurt.step().unwrap_err().kind(), ErrorKind::Numeric);
    let [hurt, whole] = [&mut hurt, &mut whole].map(|session| {
        session.accumulate(&batch, 0.25).unwrap();
        session.step().unwrap();
        margin(session.score(&batch).unwrap())
    });
    assert!((hurt - whole).abs() < 1e-5, "{hurt} against {whole}");
}

#[test]
fn calls_out_of_order_and_examples_that_do_not_fit_are_refused() {
    let model = model(&Project::new());
    let mut session = start(&model, "cpu", None);
    let errors = [
        ("at least one target", session.step().unwrap_err()),
        ("follow a forward pass", session.backward(&[1.0; 2 * SEQ]).unwrap_err()),
        ("up to 17 tokens", session.batch(&[(&[1; SEQ + 2], 0)]).unwrap_err()),
        (
            "vocabulary",
            session
                .batch(&[(&[1 << 20; 2], 0)])
                .and_then(|it| session.score(&it).map(drop))
                .unwrap_err(),
        ),
    ];
    for (cause, error) in errors {
        assert!(error.kind() == ErrorKind::Data && error.to_string().contains(cause), "{error}");
    }
    let mut resumed = options(1);
    resumed.resume = true;
    let refused = model.session(&Device::new(DeviceKind::CPU).unwrap(), &resumed);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Options);
}
