//! Connections, routes and bodies, each within its limits.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, mpsc};
use tokio_io_timeout::TimeoutStream;

use super::choice::Choice;
use super::engine::Job;
use super::refusal::Refusal;
use super::request::{Endpoint, Order};
use super::response::{Reply, model_as_json, stopping};
use super::{MOST_JOBS, Service};

/// Further ones wait to be accepted. A Mac allows a process 256 open files.
const MOST_CONNECTIONS: usize = 192;
const MOST_HEADER_BYTES: usize = 64 << 10;
const MOST_BODY_BYTES: usize = 4 << 20;
/// A larger body is read this far and dropped, since most clients hear nothing until they have sent all.
const MOST_DROPPED_BYTES: usize = 64 << 20;
/// For a client to send its headers, to send its body, and to take any more of an answer.
const TIMEOUT: Duration = Duration::from_secs(30);

type Response = hyper::Response<Either<Full<Bytes>, Reply>>;

/// A runtime that serves for as long as something blocks on it.
pub fn start(listener: std::net::TcpListener, service: Arc<Service>) -> io::Result<Runtime> {
    // Prompts are tokenized one at a time, which bounds their memory.
    let runtime = Builder::new_current_thread().enable_all().max_blocking_threads(1).build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
    runtime.spawn(async move {
        let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                // The system may be out of files, until some connection closes.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let service = service.clone();
            tokio::spawn(async move { drop((converse(stream, &service).await, place)) });
        }
    });
    Ok(runtime)
}

/// An error here is the client's, and ends only its connection.
async fn converse(
    stream: TcpStream,
    service: &Arc<Service>,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    stream.set_nodelay(true)?;
    let mut stream = TimeoutStream::new(stream);
    stream.set_write_timeout(Some(TIMEOUT));
    let respond =
        service_fn(|request| async { Ok::<_, Infallible>(respond(service, request).await) });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).max_buf_size(MOST_HEADER_BYTES);
    Ok(http.serve_connection(TokioIo::new(Box::pin(stream)), respond).await?)
}

async fn respond(service: &Arc<Service>, request: Request<Incoming>) -> Response {
    let origin = match service.access.check_source(request.headers()) {
        Ok(origin) => origin,
        Err(refusal) => return refused(refusal),
    };
    let asked_headers = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let mut response = match request.method() == Method::OPTIONS && origin.is_some() {
        true => with_json(&json!({})),
        false => route(service, request).await.unwrap_or_else(refused),
    };
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
        headers.extend(asked_headers.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
    }
    response
}

async fn route(service: &Arc<Service>, request: Request<Incoming>) -> Result<Response, Refusal> {
    service.access.check_key(request.headers())?;
    let (path, name) = (request.uri().path().trim_end_matches('/'), &service.name);
    let only = |method: Method| match *request.method() == method {
        true => Ok(()),
        false => Err(Refusal::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            format!("this path takes {method}"),
        )),
    };
    let endpoint = match path {
        "/v1/completions" => Endpoint::Completions,
        "/v1/chat/completions" => Endpoint::Chat,
        "/v1/models" => {
            return only(Method::GET)
                .map(|()| with_json(&json!({ "object": "list", "data": [model_as_json(name)] })));
        }
        // Any name means the one model, as it does in a request.
        _ if path.starts_with("/v1/models/") => {
            return only(Method::GET).map(|()| with_json(&model_as_json(name)));
        }
        _ => {
            let message = "this server has /v1/models, /v1/completions and /v1/chat/completions";
            return Err(Refusal::new(StatusCode::NOT_FOUND, "unknown_url", message));
        }
    };
    only(Method::POST)?;
    let late = |_| {
        Refusal::new(
            StatusCode::REQUEST_TIMEOUT,
            "timeout",
            format!("the body took over {TIMEOUT:?} to arrive"),
        )
    };
    let body =
        tokio::time::timeout(TIMEOUT, read_body(request.into_body())).await.map_err(late)??;
    let reader = service.clone();
    let order = tokio::task::spawn_blocking(move || reader.read(endpoint, &body)).await.map_err(
        |cause| {
            Refusal::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                "server_error",
                format!("this is a bug in anetrain: {cause}"),
            )
        },
    )??;
    let streams = order.streams;
    let reply = submit(service, endpoint, order)?;
    if streams {
        Ok(with_body(Either::Right(reply), "text/event-stream"))
    } else {
        Ok(with_json(&reply.whole().await?))
    }
}

async fn read_body(mut body: Incoming) -> Result<Vec<u8>, Refusal> {
    let (mut kept, mut length) = (Vec::new(), 0);
    let is_worth_reading = hyper::body::Body::size_hint(&body).lower() <= MOST_DROPPED_BYTES as u64;
    while is_worth_reading
        && length <= MOST_DROPPED_BYTES
        && let Some(frame) = body.frame().await
    {
        let frame =
            frame.map_err(|cause| Refusal::new(StatusCode::BAD_REQUEST, "invalid_body", cause))?;
        let data = frame.into_data().unwrap_or_default();
        length += data.len();
        if length <= MOST_BODY_BYTES {
            kept.extend_from_slice(&data);
        }
    }
    if !is_worth_reading || length > MOST_BODY_BYTES {
        let message = format!("the body is over the limit of {} MiB", MOST_BODY_BYTES >> 20);
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message));
    }
    Ok(kept)
}

/// Gives the engine a job for each choice, or none if there is no room for all.
fn submit(service: &Service, endpoint: Endpoint, order: Order) -> Result<Reply, Refusal> {
    let mut places = service.places.clone().try_acquire_many_owned(order.requests.len() as u32).map_err(|_| {
        let message = format!("the server has its limit of {MOST_JOBS} answers waiting or under way; try again soon");
        Refusal::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
    })?;
    let (sender, updates) = mpsc::unbounded_channel();
    let reply = Reply::new(endpoint, &service.name, &order, updates);
    let rules = Arc::new(order.rules);
    for (index, request) in order.requests.into_iter().enumerate() {
        let place = places.split(1).expect("there is one for each choice");
        let choice = Choice::new(index, rules.clone(), sender.clone(), place);
        service.jobs.send(Job { request, choice }).map_err(|_| stopping())?;
    }
    Ok(reply)
}

fn refused(refusal: Refusal) -> Response {
    let mut response = with_json(&refusal.to_json());
    *response.status_mut() = refusal.status;
    response
}

fn with_json(value: &Value) -> Response {
    with_body(Either::Left(value.to_string().into()), "application/json")
}

fn with_body(body: Either<Full<Bytes>, Reply>, content_type: &'static str) -> Response {
    let mut response = Response::new(body);
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
