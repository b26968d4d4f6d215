//! `anetrain tokenizer`.

use std::path::PathBuf;

use anetrain::TokenizerOptions;
use serde_json::json;

use super::{Common, Outcome, output};

/// Train a tokenizer on your own text, to pre-train a model with
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:
  anetrain tokenizer --data books --vocab 4096 --out words
  anetrain train --model stories15m --tokenizer words --data books --out run")]
pub struct Args {
    /// Text, JSON, CSV, TSV or Parquet, a folder of these, a hub data set, or `sample`
    #[arg(long, value_name = "P")]
    data: PathBuf,
    /// The folder to write, which must be new or empty
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    options: TokenizerOptions,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let trained = anetrain::train_tokenizer(&args.data, &args.out, &args.options)?;
    trained.notices.iter().for_each(output::warn);
    let (path, vocab, bytes) =
        (args.out.display().to_string(), trained.vocab, trained.bytes_per_token);
    common.show(&json!({ "path": path, "vocab": vocab, "bytes_per_token": bytes }), || {
        let [out, data] = [&args.out, &args.data].map(|path| output::shell_word(path));
        output::line(format_args!(
            "Wrote {vocab} tokens to {path}. On this data a token has {bytes:.2} bytes.\n\
             Next: anetrain train --model tiny --tokenizer {out} --data {data} --out run"
        ));
    });
    Ok(())
}
