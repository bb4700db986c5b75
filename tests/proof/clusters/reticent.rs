//! A proxy for an etcd member that withholds its metrics or its status from clients, as some proxies and some versions of
//! etcd do.

use std::convert::Infallible;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::codegen::http::{Request, Response};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};

/// Which sources of figures the proxy lets through.
#[derive(Clone, Copy, Debug)]
pub struct Tells {
    pub metrics: bool,
    pub status: bool,
}

pub struct Reticent {
    pub address: String,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Reticent {
    pub async fn before(member: String, tells: Tells) -> Self {
        let [front, filter] =
            [TcpListener::bind("127.0.0.1:0").await.unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap()];
        let [address, filtered] = [&front, &filter].map(|listener| listener.local_addr().unwrap().to_string());
        let service = NoStatus(Endpoint::from_shared(format!("http://{member}")).unwrap().connect_lazy());
        let incoming = TcpIncoming::from(filter).with_nodelay(Some(true));
        let filter = async { Server::builder().serve_with_incoming(service, incoming).await.unwrap() };
        let front = async move {
            while let Ok((client, _)) = front.accept().await {
                let grpc = if tells.status { member.clone() } else { filtered.clone() };
                tokio::spawn(carry(client, tells.metrics.then(|| member.clone()), grpc));
            }
        };
        Self { address, _tasks: [tokio::spawn(filter), tokio::spawn(front)].map(AbortOnDropHandle::new) }
    }
}

async fn carry(mut client: TcpStream, pages: Option<String>, grpc: String) -> std::io::Result<()> {
    let mut first = [0];
    client.peek(&mut first).await?;
    let Some(server) = (if first == *b"G" { pages } else { Some(grpc) }) else { return Ok(()) };
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}

/// A gRPC service that refuses `Status` requests, and forwards all others to the member.
#[derive(Clone)]
struct NoStatus(Channel);

impl Service<Request<Body>> for NoStatus {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let mut member = self.0.clone();
        Box::pin(async move {
            if request.uri().path() == "/etcdserverpb.Maintenance/Status" {
                return Ok(Status::permission_denied("etcdserver: permission denied").into_http());
            }
            let forward = async {
                std::future::poll_fn(|context| member.poll_ready(context)).await?;
                member.call(request).await
            };
            Ok(forward.await.unwrap_or_else(|error| Status::unavailable(error.to_string()).into_http()))
        })
    }
}
