//! `anetrain train`.

use std::path::{Path, PathBuf};

use anetrain::events::{End, Outcome as RunOutcome};
use anetrain::{Device, LoadOptions, Model, internal};
use anetrain_train::{Alone, Ranks, Record};

use super::data_options::DATA_HELP;
use super::observer::Observer;
use super::options::{MODEL_HELP, TOKENIZER_HELP};
use super::training_options::TrainingArgs;
use super::{Common, Failure, Outcome, distributed, interrupt, output};

/// The options that may stand alone: the first finds the rest, and the others only give advice.
const STAND_ALONE: [&str; 3] = ["resume", "scratch", "ckpt"];

/// Train a model from random weights, or fine-tune one, whole or with LoRA
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  anetrain train --model tiny --data sample --steps 200 --out run
  anetrain train --model HuggingFaceTB/SmolLM2-135M --data notes.txt --lora-rank 8 --out run
  anetrain train --model HuggingFaceTB/SmolLM2-135M-Instruct --data tickets.csv \\
      --prompt-field text --completion-field category --out run
  anetrain train --out run --resume
  mpirun -n 2 anetrain train --distributed --model tiny --data sample --out run")]
pub struct Args {
    #[arg(long, value_name = "M", help = MODEL_HELP, required_unless_present_any = STAND_ALONE)]
    model: Option<PathBuf>,
    #[arg(long, value_name = "T", help = TOKENIZER_HELP)]
    tokenizer: Option<PathBuf>,
    #[arg(long, value_name = "P", help = DATA_HELP, required_unless_present_any = STAND_ALONE)]
    data: Option<PathBuf>,
    /// The run folder, for the weights, the events and the checkpoint
    #[arg(long, value_name = "DIR", required_unless_present_any = ["scratch", "ckpt"])]
    out: Option<PathBuf>,
    /// Continue the run in --out, with its saved settings
    #[arg(long)]
    resume: bool,
    /// Let --resume change --steps, --epochs, --lr, --warmup, --schedule, --weight-decay or --clip
    #[arg(long, requires = "resume")]
    accept_changes: bool,
    /// Show curves, speed and samples on the whole terminal, in place of the progress bar
    #[arg(long)]
    dashboard: bool,
    /// Under Open MPI's mpirun, share each step among the ranks: N ranks equal --accum times N
    #[arg(long)]
    distributed: bool,
    /// maderix/ANE's name for a start from random weights
    #[arg(long, hide = true)]
    scratch: bool,
    /// maderix/ANE's name for the checkpoint
    #[arg(long, hide = true, value_name = "PATH")]
    ckpt: Option<PathBuf>,
    #[command(flatten)]
    training: TrainingArgs,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    if args.distributed {
        distributed::run(args.resume, common, |ranks| train(args, common, ranks))
    } else {
        train(args, common, &mut Alone)
    }
}

fn train(mut args: Args, common: &Common, ranks: &mut dyn Ranks) -> Outcome {
    if args.ckpt.is_some() {
        return Err(Failure::Usage(
            "there is no --ckpt: a run keeps its checkpoint in --out DIR, and --resume continues \
             it. To start from a maderix/ANE checkpoint, give it as --model"
                .into(),
        ));
    }
    let mut load = LoadOptions::default();
    load.seed = common.seed.unwrap_or(0);
    if let Some(out) = args.out.clone().filter(|_| args.resume) {
        let record = Record::read_shared(&out, ranks)?;
        load.seed = record.settings.seed;
        args.fill_in(record, &out, common)?;
    }
    let (Some(name), Some(data), Some(out)) = (&args.model, &args.data, &args.out) else {
        return Err(Failure::Usage(
            "give --model, --data and --out. In place of --scratch, a preset starts from random \
             weights: anetrain train --model stories110m --data tokens.bin --out run"
                .into(),
        ));
    };
    load.tokenizer = args.tokenizer.clone();
    let model = Model::load_with(name, &load)?;
    let subject = internal::subject(&model);
    if args.scratch && !args.resume && !subject.model.is_random() {
        return Err(Failure::Usage(format!(
            "--scratch asks for random weights, and {} has trained ones; give a preset or a \
             config.json as --model",
            name.display()
        )));
    }

    let mut device_options = args.training.device_options();
    device_options.report_dir = Some(out.join("refused"));
    let device = Device::with_options(args.training.device.kind(), &device_options)?;
    let prints = ranks.rank() == 0;
    device.notice().filter(|_| prints).into_iter().for_each(output::notice);
    let mut options = args.training.options(common);
    (options.resume, options.accept_changes) = (args.resume, args.accept_changes);

    if args.distributed {
        // Only rank 0 hears events, and `mpirun` also signals the ranks when one of them has died.
        interrupt::defer_quietly_to(&options.stop);
    }
    let dashboard = (args.dashboard && prints).then_some(&options.stop);
    let mut observer = Observer::new(out, common.json, dashboard);
    if prints {
        observer.wait();
    }
    let end = internal::train(&model, &device, [data, out], &options, ranks, &mut |event| {
        // Until the first event there is nothing to save, and Ctrl-C need not wait.
        interrupt::defer_to(&options.stop);
        observer.show(event);
    })?;
    drop(observer);
    if !common.json && prints {
        let generate_with = match Record::read(out)?.has_chats() {
            true => " --chat",
            false if subject.tokenizer.is_some() => "",
            false => " --tokenizer YOUR_TOKENIZER",
        };
        output::line(summary(&end, out, generate_with));
    }
    if end.outcome == RunOutcome::Interrupted { Err(Failure::Interrupted) } else { Ok(()) }
}

impl Args {
    /// Takes what was not given from the run's record.
    fn fill_in(&mut self, record: Record, out: &Path, common: &Common) -> Outcome {
        let Record { origin, settings, .. } = record;
        // A checkpoint of full training needs only a config and a tokenizer, which the run has too.
        let own = out.join("model");
        let is_gone = |name: &str| Path::new(name).is_absolute() && !Path::new(name).exists();
        let use_own = settings.lora_rank.is_none() && own.is_dir() && self.model.is_none();
        if use_own && (is_gone(&origin.model) || origin.tokenizer.as_deref().is_some_and(is_gone)) {
            self.model = Some(own);
        } else {
            self.model.get_or_insert(origin.model.into());
            self.tokenizer = self.tokenizer.take().or(origin.tokenizer.map(PathBuf::from));
        }
        self.data.get_or_insert(origin.data.into());
        let training = &mut self.training;
        training.device.device.get_or_insert(origin.device.parse()?);
        training.device.ane_form.get_or_insert(origin.ane_form.parse()?);
        training.weight_grads.get_or_insert(origin.weight_grads.parse()?);
        training.device.strict |= origin.strict;
        let threads = origin.threads.filter(|_| common.threads.is_none());
        Common { threads, ..*common }.start_threads()
    }
}

/// `generate_with` has the options that `generate` needs for this model.
fn summary(end: &End, out: &Path, generate_with: &str) -> String {
    let mut text = match end.outcome {
        RunOutcome::Interrupted => format!("Stopped after step {}", end.step),
        _ if end.stopped_early => format!("Out of patience at step {}", end.step),
        _ => format!("Finished at step {}", end.step),
    };
    for (name, loss) in [("loss", end.loss), ("held-out loss", end.val_loss)] {
        text.extend(loss.map(|loss| format!(", {name} {loss:.4}")));
    }
    text += &format!(". The weights are in {}.", end.path.as_deref().unwrap_or_default());

    let mut model = out;
    if let (Some(best), Some(path)) = (end.best_val_loss, &end.best_path)
        && end.val_loss.is_some_and(|latest| best < latest)
    {
        model = Path::new(path);
        text += &match end.best_step {
            Some(0) => format!(
                "\nNo step improved on the starting weights ({best:.4}), which are in {path}; try \
                 more data or a lower --lr."
            ),
            Some(step) => {
                format!("\nThose of step {step} were better ({best:.4}), and are in {path}.")
            }
            None => format!("\nEarlier ones were better ({best:.4}), and are in {path}."),
        };
    }
    let next = match end.outcome {
        RunOutcome::Interrupted => format!("train --out {} --resume", output::shell_word(out)),
        _ => format!("generate --model {}{generate_with}", output::shell_word(model)),
    };
    format!("{text}\nNext: anetrain {next}")
}
