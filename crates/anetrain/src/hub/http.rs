//! Requests to the hub: redirects, waiting for a busy server, and where the token may go.

use std::sync::Arc;
use std::time::Duration;

use indicatif::ProgressBar;
use ureq::http::{Method, Request};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use super::failure::{Failure, Refusal};
use super::{environment, proxy};
use crate::Result;

const MAX_REDIRECTS: usize = 10;
/// How often a busy server is asked again.
const RETRIES: u32 = 5;
/// The hub counts requests over five minutes, so a longer wait means something else.
const MAX_WAIT: Duration = Duration::from_secs(600);
const MAX_MESSAGE_CHARS: usize = 500;

pub type Response = ureq::http::Response<Body>;

pub struct Http {
    endpoint: Url,
    token: Option<String>,
    agent: Agent,
}

impl Http {
    pub fn new() -> Result<Self> {
        let endpoint = environment::endpoint()?;
        let config = Agent::config_builder()
            .user_agent(concat!("anetrain/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls())
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_per_read(Some(environment::patience()?))
            .http_status_as_error(false)
            // Each hop needs its own choice of proxy, and of whether to send the token.
            .max_redirects(0)
            .build();
        Ok(Self { endpoint, token: environment::token()?, agent: config.new_agent() })
    }

    /// The address on the hub with these parts of a path, each of which is escaped.
    pub fn url<'a>(&self, parts: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an http address has a path").pop_if_empty().extend(parts);
        url
    }

    /// The headers that describe a file. For a large file the hub gives them with its redirect to
    /// storage, which knows neither the commit nor the hash, so that redirect is not followed.
    pub fn head(&self, url: &Url) -> Result<Response, Failure> {
        self.follow(&Method::HEAD, url, 0, |response, leaves_host| {
            let has = |name| header(response, name).is_some();
            has("x-repo-commit") && (has("x-linked-etag") || leaves_host && has("etag"))
        })
    }

    /// Asks for the bytes from `start` on. A server may send all of them instead.
    pub fn get(&self, url: &Url, start: u64) -> Result<Response, Failure> {
        self.follow(&Method::GET, url, start, |_, _| false)
    }

    /// Follows each redirect, unless `is_final` takes it for the answer.
    fn follow(
        &self,
        method: &Method,
        url: &Url,
        start: u64,
        is_final: impl Fn(&Response, bool) -> bool,
    ) -> Result<Response, Failure> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_patiently(method, &url, start)?;
            if response.status().is_success() {
                return Ok(response);
            }
            let location = header(&response, "location").and_then(|to| url.join(to).ok());
            let Some(next) = location.filter(|_| response.status().is_redirection()) else {
                return Err(Failure::Refused(self.refusal(&url, response)));
            };
            if is_final(&response, next.origin() != url.origin()) {
                return Ok(response);
            }
            url = next;
        }
        Err(Failure::Connection("the server redirects without end".into()))
    }

    fn send_patiently(&self, method: &Method, url: &Url, start: u64) -> Result<Response, Failure> {
        for retry in 0..RETRIES {
            let response = self.send(method, url, start)?;
            let is_busy = [408, 429, 500, 502, 503, 504].contains(&response.status().as_u16());
            let wait = Duration::from_secs(seconds_to_wait(&response).unwrap_or(8.min(1 << retry)));
            if !is_busy || wait > MAX_WAIT {
                return Ok(response);
            }
            let message = format!("The hub is busy. Asking again in {} s.", wait.as_secs());
            let spinner = ProgressBar::new_spinner().with_message(message);
            spinner.enable_steady_tick(Duration::from_millis(200));
            std::thread::sleep(wait);
            spinner.finish_and_clear();
        }
        self.send(method, url, start)
    }

    fn send(&self, method: &Method, url: &Url, start: u64) -> Result<Response, Failure> {
        let mut request = Request::builder().method(method).uri(url.as_str());
        // Sizes and ranges count the file's own bytes only if it is not compressed on the way.
        request = request.header("Accept-Encoding", "identity");
        if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        if let Some(token) = self.token.as_ref().filter(|_| self.is_hub(url)) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let proxy = proxy::choose(url)?;
        let through = proxy.as_ref().map(|proxy| format!(" through the proxy {}", proxy.host()));
        let failed = |cause: ureq::Error| {
            let (host, through) = (host(url), through.as_deref().unwrap_or_default());
            Failure::Connection(format!("cannot reach {host}{through} ({cause})"))
        };
        let request = request.body(()).map_err(|cause| failed(cause.into()))?;
        self.agent.run(self.agent.configure_request(request).proxy(proxy).build()).map_err(failed)
    }

    /// Whether `url` has the hub's scheme, host and port, or is the https form of a plain http hub.
    fn is_hub(&self, url: &Url) -> bool {
        let hub = &self.endpoint;
        let has_usual_ports = hub.port().is_none() && url.port().is_none();
        url.origin() == hub.origin()
            || url.scheme() == "https" && url.host() == hub.host() && has_usual_ports
    }

    fn refusal(&self, url: &Url, mut response: Response) -> Refusal {
        let in_header = header(&response, "x-error-message").map(String::from);
        let message = in_header.or_else(|| {
            let body = response.body_mut().with_config().limit(1 << 16).read_to_vec().ok()?;
            let json: serde_json::Value = serde_json::from_slice(&body).ok()?;
            json["error"].as_str().map(String::from)
        });
        Refusal {
            status: response.status().as_u16(),
            code: header(&response, "x-error-code").map(String::from),
            message: message.map(|text| text.chars().take(MAX_MESSAGE_CHARS).collect()),
            other_host: (!self.is_hub(url)).then(|| host(url)),
        }
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    std::str::from_utf8(response.headers().get(name)?.as_bytes()).ok()
}

/// What a busy server asks for: `Retry-After: 30`, or the hub's own `RateLimit: "api";r=0;t=30`,
/// which says that no requests remain for 30 seconds.
fn seconds_to_wait(response: &Response) -> Option<u64> {
    let until_reset = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == 429)?;
        limit.split(';').find_map(|part| part.trim().strip_prefix("t=")?.parse().ok())
    };
    header(response, "retry-after").and_then(|wait| wait.trim().parse().ok()).or_else(until_reset)
}

/// The part of an address that is safe to show. The rest may hold a password or a signature.
fn host(url: &Url) -> String {
    url[url::Position::BeforeHost..url::Position::AfterPort].into()
}

/// Trusts the system's certificates, or those in `SSL_CERT_FILE`. With none, each https request
/// fails with an error that names the unknown issuer.
#[expect(deprecated, reason = "the other provider, aws-lc, adds minutes of C to each install")]
fn tls() -> TlsConfig {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .build()
}
