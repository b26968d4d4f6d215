//! OpenAI's API over HTTP.
//!
//! One thread speaks HTTP (`http`): it lets a request in (`access`), reads it (`request`) and words the
//! answer (`response`). The caller's thread generates (`engine`), and cuts each text as was asked (`choice`).

mod access;
mod choice;
mod engine;
mod http;
mod refusal;
mod request;
mod response;

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::sync::{Arc, mpsc};

use anetrain_ir::MOST_SEQUENCES;
use tokio::sync::{Semaphore, oneshot};

use crate::generate::{Batcher, Sampler, default_sequences};
use crate::options::{non_negative, positive, probability};
use crate::{Device, Error, GenerateOptions, Generation, Model, Prompter, Result, memory};
use access::Access;
use choice::Choice;
use engine::Job;

/// Each of the requests that decode together may need memory for this many tokens.
const DEFAULT_CONTEXT: usize = 4096;
/// The most answers that wait or are being written.
const MOST_JOBS: usize = 128;

/// How to serve. Start from `ServeOptions::default()`.
#[derive(Clone, Default, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct ServeOptions {
    /// The port; 0 takes any that is free [default: 8080].
    #[arg(long, value_name = "N", help_heading = "Network")]
    pub port: Option<u16>,
    /// The IP address to listen on. Any but this machine's own needs a key [default: 127.0.0.1].
    #[arg(long, value_name = "ADDRESS", help_heading = "Network")]
    pub host: Option<IpAddr>,
    /// What clients must send as their key. Other users can see a command line, so prefer the variable
    /// ANETRAIN_API_KEY.
    #[arg(long, value_name = "KEY", help_heading = "Network")]
    pub api_key: Option<String>,
    /// Let pages from this origin call the server, such as http://localhost:3000.
    #[arg(long, value_name = "ORIGIN", num_args = 1.., help_heading = "Network")]
    pub allow_origin: Vec<String>,
    /// The most tokens in a prompt with its answer [default: 4096, or the model's context if that is less].
    #[arg(long, value_name = "N", value_parser = positive::<usize>)]
    pub context: Option<usize>,
    /// The most answers that decode together, up to 32 [default: 8 on the CPU and 32 on the Neural Engine,
    /// or as many as fit in memory].
    #[arg(long, value_name = "N", value_parser = positive::<usize>)]
    pub parallel: Option<usize>,
    /// For requests that give none [default: 0.8].
    #[arg(long, value_name = "T", value_parser = non_negative, allow_negative_numbers = true)]
    pub temperature: Option<f64>,
    /// For requests that give none [default: 0.95].
    #[arg(long, value_name = "P", value_parser = probability, allow_negative_numbers = true)]
    pub top_p: Option<f64>,
    /// A system message for chats that have none.
    #[arg(skip)]
    pub system: Option<String>,
}

/// A loaded model and a port, from [`Model::server`]. Requests wait until it runs.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    batcher: Batcher<'static, Choice>,
    parallel: usize,
    service: Service,
    jobs: mpsc::Receiver<Job>,
}

/// What answering a request needs.
struct Service {
    access: Access,
    /// The model's name in the API.
    name: String,
    prompter: Prompter,
    vocabulary: usize,
    context: usize,
    defaults: GenerateOptions,
    system: Option<String>,
    /// Has a permit for each job.
    places: Arc<Semaphore>,
    jobs: mpsc::Sender<Job>,
}

impl Model {
    /// Takes a port and loads the model, to answer OpenAI's API under `/v1`.
    pub fn server(&self, device: &Device, options: &ServeOptions) -> Result<Server> {
        let wanted = SocketAddr::new(
            options.host.unwrap_or(Ipv4Addr::LOCALHOST.into()),
            options.port.unwrap_or(8080),
        );
        let access = Access::new(wanted.ip(), options)?;
        let mut defaults = GenerateOptions::default();
        defaults.temperature = options.temperature.unwrap_or(defaults.temperature);
        defaults.top_p = options.top_p.unwrap_or(defaults.top_p);
        Sampler::new(&defaults, 0)?;
        let (prompter, generator) = (self.prompter()?, self.generator(device, &defaults)?);
        let (context, parallel) = self.sizes_to_serve(&generator.program, device, options)?;

        let refused =
            |cause| Error::io(format!("cannot listen on {wanted}: {cause}; give another --port"));
        let listener = TcpListener::bind(wanted).map_err(refused)?;
        let address = listener.local_addr().map_err(refused)?;
        let mut batcher = generator.batcher(context)?;
        let (sender, jobs) = mpsc::channel();
        let service = Service {
            // A path would tell clients about this machine.
            name: match Path::new(&self.source.0) {
                path if path.is_absolute() => {
                    path.file_name().unwrap_or_default().display().to_string()
                }
                _ => self.name.clone(),
            },
            vocabulary: generator.program.vocabulary(),
            system: options.system.clone(),
            places: Arc::new(Semaphore::new(MOST_JOBS)),
            jobs: sender,
            access,
            prompter,
            context,
            defaults,
        };
        Ok(Server { parallel: batcher.widen(parallel), listener, address, batcher, service, jobs })
    }

    /// The context, and how many sequences of that length decode together.
    fn sizes_to_serve(
        &self,
        program: &anetrain_ir::Program,
        device: &Device,
        options: &ServeOptions,
    ) -> Result<(usize, usize)> {
        let config = self.stored.config();
        // Past its first context, a model with LongRoPE would read even short prompts with the long factors.
        let context = options.context.unwrap_or(DEFAULT_CONTEXT.min(config.context_for(1)));
        if !(2..=config.context).contains(&context) {
            return Err(Error::options(format!(
                "--context must be from 2 to the model's {}",
                config.context
            )));
        }
        if options.parallel.is_some_and(|count| !(1..=MOST_SEQUENCES).contains(&count)) {
            return Err(Error::options(format!("--parallel must be from 1 to {MOST_SEQUENCES}")));
        }
        let fitting = memory::sequences_that_fit(program, context);
        match options.parallel.unwrap_or(default_sequences(device.kind()).min(fitting).max(1)) {
            parallel if parallel <= fitting => Ok((context, parallel)),
            parallel => Err(Error::memory(format!(
                "there is memory for the model and {fitting} sequences of {context} tokens, not {parallel}; lower \
                 --parallel or --context, or add --base-dtype int4"
            ))),
        }
    }
}

impl Server {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The most tokens in a prompt with its answer.
    pub fn context(&self) -> usize {
        self.service.context
    }

    /// The most answers that decode together.
    pub fn parallel(&self) -> usize {
        self.parallel
    }

    /// Answers requests for as long as `goes_on` says so, which it is asked several times a second.
    /// `on_answer` hears each answer as it ends.
    pub fn run(
        self,
        goes_on: impl Fn() -> bool,
        mut on_answer: impl FnMut(&Result<Generation>),
    ) -> Result<()> {
        let Self { listener, mut batcher, service, jobs, .. } = self;
        let runtime = http::start(listener, Arc::new(service))
            .map_err(|cause| Error::io(format!("cannot start the server: {cause}")))?;
        std::thread::scope(|scope| {
            // It is dropped on any way out, a panic included, and that ends the other thread.
            let (_running, ended) = oneshot::channel::<()>();
            scope.spawn(move || runtime.block_on(ended));
            engine::run(&mut batcher, &jobs, &goes_on, &mut on_answer);
        });
        Ok(())
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}

/// It leaves the key out.
impl fmt::Debug for ServeOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServeOptions")
            .field("host", &self.host)
            .field("port", &self.port)
            .finish_non_exhaustive()
    }
}
