//! `anetrain serve`.

use anetrain::{DataOptions, Finish, Generation, ServeOptions};
use serde_json::json;

use super::options::{BaseArgs, DeviceArgs, ModelArgs};
use super::{Common, Failure, Outcome, output};

const KEY_VARIABLE: &str = "ANETRAIN_API_KEY";

/// Answer OpenAI's API, for chat clients and the `openai` package
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain serve --model run --port 8080")]
#[command(mut_args(|arg| {
    let is_for_rows = ["prompt_field", "completion_field", "split", "subset"].contains(&arg.get_id().as_str());
    if is_for_rows { arg.hide(true) } else { arg }
}))]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    base: BaseArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    options: ServeOptions,
    #[command(flatten)]
    chats: DataOptions,
}

pub fn run(Args { model, base, device, mut options, chats }: Args, common: &Common) -> Outcome {
    if chats.prompt_field.is_some() || chats.split.is_some() || chats.subset.is_some() {
        return Err(Failure::Usage(
            "a server reads no data; leave out the options for fields and splits".into(),
        ));
    }
    let from_variable = || Some(std::env::var_os(KEY_VARIABLE)?.to_string_lossy().into_owned());
    options.api_key = options.api_key.or_else(from_variable);
    options.system = chats.system.clone();
    let model = model.load(common, &base)?.with_chat_template(&chats)?;
    let device = device.open_to_generate(&model)?;
    let server = model.server(&device, &options)?;

    let (url, context, parallel) =
        (format!("http://{}/v1", server.address()), server.context(), server.parallel());
    let kind = device.kind().to_string();
    common.show(&json!({ "url": url, "context": context, "parallel": parallel, "device": kind }), || {
        output::line(format_args!("Serving at {url} on {kind}: {parallel} answers at once, in a context of {context} tokens."))
    });
    Ok(server.run(
        || true,
        |answer| match answer {
            Ok(generation) => log(generation, device.is_simulated()),
            Err(error) => output::warn(error),
        },
    )?)
}

/// The log has no text, which may be private.
fn log(generation: &Generation, is_simulated: bool) {
    let Generation { prompt_tokens, cached_tokens, token_ids, finish, notices, .. } = generation;
    notices.iter().for_each(output::warn);
    let rate = generation.tokens_per_second().filter(|_| !is_simulated);
    output::note(format_args!(
        "read {prompt_tokens} tokens ({cached_tokens} cached), wrote {}{}{}",
        token_ids.len(),
        rate.map(|rate| format!(" at {rate:.1} tokens/s")).unwrap_or_default(),
        if *finish == Finish::Interrupted { ", cut short" } else { "" },
    ));
}
