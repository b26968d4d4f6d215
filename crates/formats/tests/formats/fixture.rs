//! A small model in a temporary folder, and ways to look at it and to alter it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anetrain_formats::{Error, Result, StoredModel};
use anetrain_ir::{Device, Reference};
use anetrain_models::{Config, Lora, preset};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

/// Each tensor's shape and values.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub const WEIGHTS: &str = "base/model.safetensors";

/// An adapter for any Llama.
pub fn all_linears(rank: usize, alpha: Option<f32>) -> Lora {
    Lora::new(rank, alpha, &[], &preset("tiny").unwrap()).unwrap()
}

/// Holds `base`, a Hugging Face folder that also fits llama2.c's format.
pub struct Fixture(tempfile::TempDir);

impl Fixture {
    pub fn new(tied: bool) -> Self {
        let fixture = Self(tempfile::tempdir().unwrap());
        let config = Config::llama2c([16, 5, 2, 4, 2, 7, 6], None, tied).unwrap();
        fixture.save(&StoredModel::random(config, 0), "base");
        fixture
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn open(&self, name: &str) -> Result<StoredModel> {
        open(&self.path(name))
    }

    pub fn save(&self, model: &StoredModel, name: &str) {
        let program = model.program().unwrap();
        model.save(&self.path(name), &program, &model.weights(&program)).unwrap();
    }

    /// Saves `adapter`, at rank 4 and alpha 64 and with every factor nonzero.
    pub fn save_adapter(&self, base: StoredModel) {
        let model = base.with_lora(all_linears(4, Some(64.0))).unwrap();
        let program = model.program().unwrap();
        let wave = |count| (0..count).map(|i| (i as f32).cos() / 10.0).collect();
        let weights: Vec<Vec<f32>> = program.params.iter().map(|p| wave(p.elements())).collect();
        model.save(&self.path("adapter"), &program, &weights).unwrap();
    }

    /// Reads with the `safetensors` crate, not with our reader.
    pub fn tensors(&self, name: &str) -> Tensors {
        let bytes = std::fs::read(self.path(name)).unwrap();
        let entry = |(name, view): (&str, TensorView)| {
            (name.into(), (view.shape().into(), bytemuck::pod_collect_to_vec(view.data())))
        };
        SafeTensors::deserialize(&bytes).unwrap().iter().map(entry).collect()
    }

    pub fn write_tensors(&self, name: &str, tensors: &Tensors) {
        let views = tensors.iter().map(|(name, (shape, values))| {
            (
                name,
                TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap(),
            )
        });
        std::fs::write(self.path(name), safetensors::serialize(views, None).unwrap()).unwrap();
    }

    pub fn edit_tensors(&self, name: &str, edit: impl FnOnce(&mut Tensors)) {
        let mut tensors = self.tensors(name);
        edit(&mut tensors);
        self.write_tensors(name, &tensors);
    }

    pub fn set(&self, name: &str, key: &str, value: impl Into<Value>) {
        let mut json: Value =
            serde_json::from_slice(&std::fs::read(self.path(name)).unwrap()).unwrap();
        json[key] = value.into();
        std::fs::write(self.path(name), json.to_string()).unwrap();
    }

    /// Asserts that opening and reading a model fails with a message that has all of `parts`.
    #[track_caller]
    pub fn refuses(&self, name: &str, parts: &[&str]) {
        fails(self.open(name).and_then(|model| values(&model)), parts);
    }
}

pub fn open(name: &Path) -> Result<StoredModel> {
    StoredModel::open(name, 0, &|id| Err(format!("no hub for {id}")))
}

pub fn values(model: &StoredModel) -> Result<BTreeMap<String, Vec<f32>>> {
    let program = model.program()?;
    let weights = model.weights(&program);
    program
        .params
        .iter()
        .map(|param| Ok((param.name.clone(), weights.named(&param.name)?)))
        .collect()
}

/// What the interpreter makes of a few tokens.
pub fn logits(model: &StoredModel) -> Vec<f32> {
    let program = model.program().unwrap();
    let mut logits = vec![0.0; program.vocabulary()];
    let mut decoder = Reference.load_decoder(&program, 4, &model.weights(&program)).unwrap();
    decoder.feed(&[1, 5, 2, 6], &mut logits).unwrap();
    logits
}

#[track_caller]
pub fn fails<T>(result: Result<T, Error>, parts: &[&str]) {
    let message = result.err().expect("an error").to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} in: {message}");
}

/// A checkpoint of two layers, 8 channels and 5 ids, all of whose numbers are zero.
pub fn maderix(version: i32) -> Vec<u8> {
    let mut header = [0; 24];
    header[..10].copy_from_slice(&[0x424c_5a54, version, 0, 0, 2, 5, 8, 3, 2, 16]);
    header[21..].copy_from_slice(&[1, 4, 8]);
    let parameters = 2 * (2 * 64 + 2 * 32 + 3 * 24 + 16) + 8 + 40;
    [bytemuck::cast_slice(&header), &vec![0; 12 * parameters][..]].concat()
}
