//! `anetrain train`.

use std::path::{Path, PathBuf};

use anetrain::events::{End, Outcome as RunOutcome};
use anetrain::{Device, Model, Ranks, SavedRun};

use super::observer::Observer;
use super::options::{DATA_HELP, MODEL_HELP, TOKENIZER_HELP, TrainingArgs};
use super::{Common, Failure, Outcome, failure, interrupt, output};

/// The options that need no --model or --data: --resume finds them in the run, and the other two
/// lead to an error that explains what to give instead.
const STAND_ALONE: [&str; 3] = ["resume", "scratch", "ckpt"];

/// Train a model from random weights, or fine-tune one, whole or with LoRA
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  anetrain train --model tiny --data sample --steps 200 --out run
  anetrain train --model HuggingFaceTB/SmolLM2-135M --data notes.txt --lora-rank 8 --out run
  anetrain train --model HuggingFaceTB/SmolLM2-135M-Instruct --data tickets.csv \\
      --prompt-field text --completion-field category --out run
  anetrain train --model run --data pairs.jsonl --objective dpo --lora-rank 8 --out aligned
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
    if !args.distributed {
        return train(&args, common, &mut Ranks::alone());
    }
    let mut ranks = Ranks::join()?;
    ranks.notice().filter(|_| common.threads.is_none()).into_iter().for_each(output::warn);
    let alike = ranks.check_alike(args.resume).map_err(Failure::from);
    let outcome = alike.and_then(|()| train(&args, common, &mut ranks));
    let message = match &outcome {
        Err(Failure::Error(message) | Failure::Usage(message)) => Some(message.as_str()),
        Ok(()) | Err(Failure::Reported | Failure::Misused | Failure::Interrupted) => None,
    };
    let left = ranks.leave(message, failure::print_error).map_err(Failure::from);
    if message.is_some() { Err(Failure::Reported) } else { left.and(outcome) }
}

fn train(args: &Args, common: &Common, ranks: &mut Ranks) -> Outcome {
    if args.ckpt.is_some() {
        return Err(Failure::Usage(
            "there is no --ckpt: a run keeps its checkpoint in --out DIR, and --resume continues \
             it. To start from a maderix/ANE checkpoint, give it as --model"
                .into(),
        ));
    }
    let resumed = args.out.as_ref().filter(|_| args.resume);
    let saved = resumed.map(|out| SavedRun::open(out, ranks)).transpose()?;
    let threads = common.threads.or_else(|| saved.as_ref()?.threads());
    Common { threads, ..*common }.start_threads()?;
    let (model, data, out) = match (&saved, &args.model, &args.data, &args.out) {
        (Some(saved), name, data, Some(out)) => {
            let model = saved.model(name.as_deref(), args.tokenizer.as_deref())?;
            (model, data.as_deref().unwrap_or(saved.data()), out)
        }
        (None, Some(name), Some(data), Some(out)) => {
            (new_model(name, args, common)?, data.as_path(), out)
        }
        _ => {
            return Err(Failure::Usage(
                "give --model, --data and --out. In place of --scratch, a preset starts from random \
                 weights: anetrain train --model stories110m --data tokens.bin --out run"
                    .into(),
            ));
        }
    };
    let (kind, mut device_options) =
        args.training.device(saved.as_ref().map(SavedRun::device).transpose()?);
    device_options.report_dir = Some(out.join("refused"));
    let device = Device::with_options(kind, &device_options)?;
    let prints = ranks.rank() == 0;
    device.notice().filter(|_| prints).into_iter().for_each(output::notice);
    let mut options = args.training.options(common.seed);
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
    let end = model.train_on(ranks, &device, data, out, &options, |event| {
        // Until the first event there is nothing to save, and Ctrl-C need not wait.
        interrupt::defer_to(&options.stop);
        observer.show(event);
    })?;
    drop(observer);
    if !common.json && prints {
        let generate_with = match SavedRun::open(out, &mut Ranks::alone())?.has_chats() {
            true => " --chat",
            false if model.has_tokenizer() => "",
            false => " --tokenizer YOUR_TOKENIZER",
        };
        output::line(summary(&end, out, generate_with));
    }
    if end.outcome == RunOutcome::Interrupted { Err(Failure::Interrupted) } else { Ok(()) }
}

fn new_model(name: &Path, args: &Args, common: &Common) -> Outcome<Model> {
    let model = Model::load_with(name, &common.load_options(args.tokenizer.clone()))?;
    if args.scratch && !model.is_random() {
        return Err(Failure::Usage(format!(
            "--scratch asks for random weights, and {} has trained ones; give a preset or a \
             config.json as --model",
            name.display()
        )));
    }
    Ok(model)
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
    text += &end.path.as_ref().map_or(".".into(), |path| format!(". The weights are in {path}."));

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
