//! What `--resume` finds in a run's folder, and whether its model and data are still the same.

use std::fs::File;
use std::path::Path;

use anetrain_events::{End, Event, Notice};

use super::folder::Folder;
use super::inputs::Prepared;
use super::job::{Job, check_config, data_changed, model_changed};
use crate::checkpoint::{self, Checkpoint, Header, Progress};
use crate::store::record::{Identity, Record};
use crate::{Error, Ranks, Result, Session};

/// A run as its folder has it. Rank 0 alone holds the folder and the checkpoint's file.
pub(crate) struct Earlier {
    /// With the changes of settings that were accepted.
    pub record: Record,
    /// Those changes, in words.
    changes: Vec<String>,
    pub folder: Option<Folder>,
    /// `None` if the run stopped before its first save, or is finished and has no checkpoint.
    pub header: Option<Header>,
    checkpoint: Option<Checkpoint<File>>,
    /// The result, if no step is left to take.
    pub result: Option<End>,
}

impl Earlier {
    /// Takes the run's folder and checks its checkpoint. It changes nothing.
    pub fn open(job: &Job, ranks: &mut Ranks) -> Result<Self> {
        let mut record = Record::read_shared(job.out, ranks)?;
        let rows = record.identity.training_rows;
        // The first release read a table as prose. To go on, such a run may name its columns or
        // its split, and is then asked to accept its new tokens.
        if record.is_from_first_release() {
            record.settings.take_fields(job.options);
        }
        let (settings, changes) =
            record.settings.resumed(job.options, job.model.stored.config(), rows, ranks.size())?;
        // Settings decide which calls a rank makes, so this comes before anything acts on them.
        ranks.agree(&settings.shared_by_ranks())?;
        record.settings = settings;
        let settings = &record.settings;
        let is_last = |end: &End| end.step >= settings.steps || end.stopped_early;

        let folder = ranks.is_first().then(|| Folder::open(job.out)).transpose()?;
        let recorded = folder.as_ref().and_then(Folder::result_without_checkpoint).filter(is_last);
        let checkpoint = match &folder {
            Some(folder) if recorded.is_none() => folder.read_checkpoint()?,
            _ => None,
        };
        let header = ranks.broadcast_value(checkpoint.as_ref().map(|file| file.header.clone()))?;
        let saved = header.as_ref().map(|header| header.progress.end(settings)).filter(is_last);
        let result = ranks.broadcast_value(recorded)?.or(saved);
        Ok(Self { record, changes, folder, header, checkpoint, result })
    }

    /// Tells the result of a finished run again.
    pub fn repeat_result(
        &self,
        job: &Job,
        mut end: End,
        observer: &mut dyn FnMut(&Event),
    ) -> Result<End> {
        let change = self.change_since_finish(job)?;
        let Some(folder) = &self.folder else { return Ok(end) };
        end.seconds = 0.0;
        folder.name_weights(&mut end, &self.record.settings);
        let event = Event::End(end.clone());
        // A kill may have come between the last save and the last event.
        if !matches!(folder.rewind_events(Some(end.step))?, Some(Event::End(_))) {
            let path = folder.join(anetrain_events::FILE_NAME);
            folder.open_events()?.write(&event).map_err(|cause| Error::writing(&path, cause))?;
        }
        let notice = match (change, &self.header) {
            (Some(change), _) => format!("This run has already finished, and {change}."),
            (None, Some(_)) if end.stopped_early => {
                "This run has stopped early. To train on, give a larger --patience.".into()
            }
            (None, Some(_)) => "This run has already finished. To train on, give more --steps and \
                                --accept-changes."
                .into(),
            (None, None) => "This run has already finished. It has no checkpoint, so to train on, \
                             give its folder as --model with a new --out."
                .into(),
        };
        observer(&Event::Notice(Notice::new(notice)));
        observer(&event);
        Ok(end)
    }

    /// How the model or data of a finished run has changed. It no longer needs them, so that is no
    /// error, unless the user has named other ones that differ.
    fn change_since_finish(&self, job: &Job) -> Result<Option<Error>> {
        let Ok(prepared) = Prepared::again(job, &self.record) else { return Ok(None) };
        let (then, now) = (&self.record.origin, &job.origin());
        let same_model = then.model == now.model && then.tokenizer == now.tokenizer;
        let (recorded, identity) = (&self.record.identity, prepared.identity());
        let change = match check_config(job, recorded, &identity) {
            Ok(()) if recorded.data == identity.data => return Ok(None),
            Ok(()) => data_changed(job),
            Err(change) => change,
        };
        let has_own_inputs = then.data == now.data && (same_model || is_own_model(job));
        if has_own_inputs { Ok(Some(change)) } else { Err(change) }
    }

    /// What the user should know about the resume.
    pub fn notices(&self, job: &Job) -> Vec<String> {
        let changes = self.changes.iter().map(|change| format!("{change}."));
        let precisions = [self.record.origin.precision.clone(), job.origin().precision];
        let [then, now] = precisions.map(|precision| precision.unwrap_or("f32".into()));
        let precision = (then != now).then(|| format!("--precision was {then} and is now {now}."));
        notice(job, self.header.as_ref()).into_iter().chain(changes).chain(precision).collect()
    }

    /// Puts the checkpoint into a session that has just loaded the inputs with this `identity`.
    /// Returns how far the run had come.
    pub fn restore(
        self,
        identity: &Identity,
        session: &mut Session,
        ranks: &mut Ranks,
    ) -> Result<Option<Progress>> {
        let Some(mut header) = self.header else { return Ok(None) };
        if identity.data != self.record.identity.data {
            // Losses on other tokens cannot be compared with those to come.
            (header.progress.best_val_loss, header.progress.best_step) = (None, None);
        }
        checkpoint::restore(&header, self.checkpoint, session, ranks)?;
        Ok(Some(header.progress))
    }

    /// A checkpoint of full training replaces every weight, so those of the source may have
    /// changed. Another source is still checked, unless it is the run's own.
    pub fn check_weights(&self, job: &Job, hash: &str) -> Result<()> {
        let record = &self.record;
        let is_other = job.model.source.0 != record.origin.model && !is_own_model(job);
        let matters = record.settings.lora_rank.is_some() || self.header.is_none() || is_other;
        if matters && ![hash, ""].contains(&&*record.identity.weights) {
            return Err(model_changed(job, "weights"));
        }
        Ok(())
    }
}

/// Whether the job's model is one that its run saved.
fn is_own_model(job: &Job) -> bool {
    job.out.canonicalize().is_ok_and(|out| Path::new(&job.model.source.0).starts_with(out))
}

fn notice(job: &Job, header: Option<&Header>) -> Option<String> {
    let Some(Header { device, threads, .. }) = header else {
        return Some("The run stopped before its first save, so it starts again.".into());
    };
    let (now, threads_now) = (job.device.kind().to_string(), job.threads);
    (now != *device || threads_now != *threads).then(|| {
        format!(
            "The run was saved on {device} with --threads {threads} and continues on {now} with \
             --threads {threads_now}, so rounding may differ from an unbroken run."
        )
    })
}
