//! Opens the socket.

use std::{fmt, io, time::Duration};

use futures::future::select_ok;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, lookup_host},
    time::sleep,
};
use tokio_rustls::rustls::pki_types::ServerName;

use super::{
    fault, frames::PROTOCOL_HEADER, socket::Reader, stand_in::Direct, tls::TlsConnector,
    write_buffer::Writer,
};
use crate::{Error, ErrorKind};

/// A broker's host and port.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Endpoint {
    /// An IPv6 address has no brackets here.
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// Looks the host up afresh and races its addresses, so that a silent one does not hide the others.
async fn connect(endpoint: &Endpoint) -> io::Result<TcpStream> {
    const HEAD_START: Duration = Duration::from_millis(250);
    let attempt = |(turn, address)| {
        Box::pin(async move {
            if turn > 0 {
                sleep(HEAD_START * turn).await;
            }
            TcpStream::connect(address).await
        })
    };
    let attempts: Vec<_> = (0..)
        .zip(lookup_host((endpoint.host.as_str(), endpoint.port)).await?)
        .map(attempt)
        .collect();
    if attempts.is_empty() {
        return Err(io::ErrorKind::AddrNotAvailable.into());
    }
    Ok(select_ok(attempts).await?.0)
}

/// Connects, sends the protocol header, and waits for the start of an answer. A load balancer with
/// no broker behind it accepts connections too, and those should cost no threads and no log line.
pub(in crate::amqp) async fn dial(
    endpoint: &Endpoint,
    tls: Option<&TlsConnector>,
) -> Result<(Reader, Writer), Error> {
    let (mut reader, mut writer) = open_stream(endpoint, tls).await?;
    let mut first = [0];
    let greeting = async {
        writer.write_all(PROTOCOL_HEADER).await?;
        writer.flush().await?;
        reader.read(&mut first).await
    };
    fault::check_read(greeting.await)?;
    Ok((Box::new(io::Cursor::new(first).chain(reader)), writer))
}

/// Connects, and does the TLS handshake if there is to be one.
async fn open_stream(
    endpoint: &Endpoint,
    tls: Option<&TlsConnector>,
) -> Result<(Reader, Writer), Error> {
    let unreachable = |error| fault::from_io("it cannot be reached", error);
    let tcp = connect(endpoint).await.map_err(unreachable)?;
    tcp.set_nodelay(true).map_err(unreachable)?;
    let Some(tls) = tls else {
        let (reader, writer) = tcp.into_split();
        return Ok((Box::new(Direct(reader)), Box::new(Direct(writer))));
    };
    let name = ServerName::try_from(endpoint.host.clone()).map_err(|error| {
        Error::caused(ErrorKind::Tls, "no certificate can be checked against this host", error)
    })?;
    let stream = tls.connect(name, Direct(tcp)).await.map_err(|error| {
        Error::caused(
            ErrorKind::Tls,
            "the TLS handshake failed (does this port use TLS, and is its CA trusted?)",
            error,
        )
    })?;
    let (reader, writer) = tokio::io::split(stream);
    Ok((Box::new(reader), Box::new(writer)))
}
