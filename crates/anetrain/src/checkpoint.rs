//! The file that a run resumes from. `docs/run-folder.md` gives its layout.
//!
//! It holds every trained parameter beside its optimizer state, so that one rename replaces all
//! that must agree. It is written and read a tensor at a time.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};

use anetrain_events::End;
use anetrain_ir::{Optimizer, Slot};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::options::Settings;
use crate::{Error, Ranks, Result, Session};

const MAGIC: [u8; 12] = *b"ANETRAINCKPT";
const VERSION: u32 = 2;
/// The magic, the version and the header's length.
const PREFIX_BYTES: u64 = 24;
const CHECKSUM_BYTES: u64 = 8;
/// Limits both the header and the device's state. Real ones take kilobytes.
const MAX_PART_BYTES: u64 = 64 << 20;

const _: () = assert!(cfg!(target_endian = "little"), "tensors are stored as they lie in memory");

/// How far a run has come. The schedule and the place in the data follow from the step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The steps done.
    pub step: u64,
    /// The last step's loss.
    pub loss: Option<f64>,
    /// The latest held-out loss.
    pub val_loss: Option<f64>,
    /// The lowest held-out loss.
    pub best_val_loss: Option<f64>,
    /// The step that had it.
    #[serde(default)]
    pub best_step: Option<u64>,
    /// The evaluations since then.
    #[serde(default)]
    pub evaluations_since_best: u64,
    /// The int8 scales of quantisation-aware training, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub int8_scales: BTreeMap<String, f32>,
}

impl Progress {
    /// The result of a run that finishes here.
    pub(crate) fn end(&self, settings: &Settings) -> End {
        let mut end = End::default();
        (end.step, end.loss) = (self.step, self.loss);
        (end.val_loss, end.best_val_loss) = (self.val_loss, self.best_val_loss);
        end.best_step = self.best_step;
        end.stopped_early =
            self.step < settings.steps && settings.is_out_of_patience(self.evaluations_since_best);
        end
    }
}

/// All of a checkpoint but its numbers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// How far the run had come.
    #[serde(flatten)]
    pub progress: Progress,
    /// The device that wrote it.
    pub device: String,
    /// Its thread count.
    pub threads: usize,
    device_state_bytes: u64,
    /// The names of the optimizer's tensors, which follow each weight in this order.
    optimizer_state: Vec<String>,
    /// The same for each parameter that has other tensors, as those that Muon leaves to AdamW do.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    other_state: BTreeMap<String, Vec<String>>,
    /// The name and length of each trained parameter, in the order of the file.
    parameters: Vec<(String, u64)>,
}

impl Header {
    /// Describes the trained parameters of `session`.
    pub(crate) fn new(progress: Progress, session: &Session, device: &str, threads: usize) -> Self {
        let optimizer = session.settings.device_optimizer();
        let trained = session.program.params.iter().filter(|param| param.trainable);
        let parameters = trained.map(|param| (param.name.clone(), param.elements() as u64));
        let names = |optimizer: Optimizer| {
            optimizer.state_names().iter().map(|&name| name.into()).collect()
        };
        let other_state = session.program.each_param().filter_map(|(id, param)| {
            let own = session.program.optimizer_of(id, optimizer);
            (param.trainable && own != optimizer).then(|| (param.name.clone(), names(own)))
        });
        Self {
            progress,
            device: device.into(),
            threads,
            device_state_bytes: 0,
            optimizer_state: names(optimizer),
            other_state: other_state.collect(),
            parameters: parameters.collect(),
        }
    }

    fn state_of(&self, parameter: &str) -> &[String] {
        self.other_state.get(parameter).unwrap_or(&self.optimizer_state)
    }

    /// `None` on overflow.
    fn body_bytes(&self) -> Option<u64> {
        self.parameters.iter().try_fold(self.device_state_bytes, |sum, (name, elements)| {
            let per_element = 4 * (1 + self.state_of(name).len() as u64);
            sum.checked_add(elements.checked_mul(per_element)?)
        })
    }

    /// The slots in the order of the file. Parameters are matched by name, so that a release may
    /// reorder a program's.
    fn slots(&self, session: &Session) -> Result<Vec<Slot>> {
        let (program, optimizer) = (&session.program, session.settings.device_optimizer());
        let trained = || program.each_param().filter(|(_, param)| param.trainable);
        let misfit = |name: &str| {
            Error::run(format!(
                "the checkpoint and the model differ in {name}; resume with the model that the \
                 run started from"
            ))
        };
        let is_stored = |name: &String| self.parameters.iter().any(|(stored, _)| stored == name);
        if let Some((_, extra)) = trained().find(|(_, param)| !is_stored(&param.name)) {
            return Err(misfit(&extra.name));
        }
        let mut slots = Vec::new();
        for (name, elements) in &self.parameters {
            let (id, _) = trained()
                .find(|(_, param)| param.name == *name && param.elements() as u64 == *elements)
                .ok_or_else(|| misfit(name))?;
            let state = program.optimizer_of(id, optimizer).state_names();
            if self.state_of(name) != state {
                return Err(misfit("the optimizer's state"));
            }
            slots.push(Slot::Weight(id));
            slots.extend(state.iter().map(|name| Slot::State(id, name)));
        }
        Ok(slots)
    }
}

/// Hands the bytes of a checkpoint of `session` to `emit`, in order.
pub(crate) fn write(
    mut header: Header,
    session: &Session,
    mut emit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let state = session.executable.save_state();
    header.device_state_bytes = state.len() as u64;
    let json = serde_json::to_vec(&header).map_err(Error::run)?;
    let mut checksum = Xxh3::new();
    let mut put = |bytes: &[u8]| {
        checksum.update(bytes);
        emit(bytes)
    };
    let length = (json.len() as u64).to_le_bytes();
    put(&[&MAGIC[..], &VERSION.to_le_bytes(), &length, &json, &state].concat())?;
    let mut values = Vec::new();
    for slot in header.slots(session)? {
        let param = session.program.param(slot.param());
        values.resize(param.elements(), 0.0);
        session.executable.read(slot, &mut values)?;
        if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            let name = &param.name;
            return Err(Error::numeric(format!("{name} is no longer finite; use a lower --lr")));
        }
        put(bytemuck::cast_slice(&values))?;
    }
    emit(&checksum.digest().to_le_bytes())
}

/// A checkpoint whose sizes and checksum hold, ready to give its numbers.
#[derive(Debug)]
pub struct Checkpoint<R> {
    /// What it holds.
    pub header: Header,
    body: R,
}

impl<R: Read + Seek> Checkpoint<R> {
    /// Checks all of `file`. An error's message is worded to follow the file's name.
    pub fn open(mut file: R) -> io::Result<Self> {
        let damaged = |cause: &str| io::Error::other(format!("it is damaged ({cause})"));
        let length = file.seek(SeekFrom::End(0))?;
        let Some(room) = length.checked_sub(PREFIX_BYTES + CHECKSUM_BYTES) else {
            return Err(damaged("too short"));
        };
        file.rewind()?;
        if read_array(&mut file)? != MAGIC {
            return Err(damaged("not a checkpoint"));
        }
        let version = u32::from_le_bytes(read_array(&mut file)?);
        if !(1..=VERSION).contains(&version) {
            let cause =
                format!("it has format version {version}, and this release reads {VERSION}");
            return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
        }
        let header_bytes = u64::from_le_bytes(read_array(&mut file)?);
        if header_bytes > room.min(MAX_PART_BYTES) {
            return Err(damaged("its header is too long"));
        }
        let mut json = vec![0; header_bytes as usize];
        file.read_exact(&mut json)?;
        let header = parse_header(&json, version).map_err(|error| damaged(&error.to_string()))?;
        if header.body_bytes() != Some(room - header_bytes)
            || header.device_state_bytes > MAX_PART_BYTES
        {
            return Err(damaged("its length is not what its header says"));
        }

        file.rewind()?;
        let mut checksum = io::BufWriter::with_capacity(1 << 20, Xxh3::new());
        io::copy(&mut file.by_ref().take(length - CHECKSUM_BYTES), &mut checksum)?;
        if u64::from_le_bytes(read_array(&mut file)?) != checksum.into_inner()?.digest() {
            return Err(damaged("its checksum is wrong"));
        }
        file.seek(SeekFrom::Start(PREFIX_BYTES + header_bytes))?;
        Ok(Self { header, body: file })
    }
}

/// Puts a checkpoint's numbers and step into `session`. Rank 0 has the file, and sends them on.
pub(crate) fn restore(
    header: &Header,
    mut file: Option<Checkpoint<impl Read>>,
    session: &mut Session,
    ranks: &mut Ranks,
) -> Result<()> {
    let mut next = |bytes: &mut [u8]| {
        if let Some(file) = &mut file {
            let unreadable =
                |cause| Error::run(format!("cannot read the checkpoint: {cause}; resume again"));
            file.body.read_exact(bytes).map_err(unreadable)?;
        }
        ranks.broadcast(bytes)
    };
    let mut state = vec![0; header.device_state_bytes as usize];
    next(&mut state)?;
    let mut values = Vec::new();
    for slot in header.slots(session)? {
        values.resize(session.program.param(slot.param()).elements(), 0.0f32);
        next(bytemuck::cast_slice_mut(&mut values))?;
        session.executable.write(slot, &values)?;
    }
    session.steps = header.progress.step;
    Ok(session.executable.restore_state(&state)?)
}

/// Version 1 knew only AdamW's state, and had a flag for it.
fn parse_header(json: &[u8], version: u32) -> serde_json::Result<Header> {
    let mut header: serde_json::Map<_, _> = serde_json::from_slice(json)?;
    if let (1, Some(moments)) = (version, header.remove("moments")) {
        let names = if moments == true { &["first_moment", "second_moment"][..] } else { &[] };
        header.insert("optimizer_state".into(), names.into());
    }
    serde_json::from_value(header.into())
}

fn read_array<const N: usize>(file: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}
