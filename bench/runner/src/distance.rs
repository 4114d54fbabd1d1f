//! A proxy on loopback that makes the broker seem far away. It adds delay, and limits nothing.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

pub const ROUND_TRIP: Duration = Duration::from_millis(10);

/// It takes no more connections once it is dropped. The others end with either of their ends.
#[derive(Debug)]
pub struct Distance {
    pub address: SocketAddr,
    _accepting: JoinSet<Result<()>>,
}

impl Distance {
    pub async fn to(broker: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (address, mut accepting) = (listener.local_addr()?, JoinSet::new());
        accepting.spawn(async move {
            loop {
                let near = listener.accept().await?.0.into_std()?;
                near.set_nonblocking(false)?;
                let far = TcpStream::connect(broker)?;
                carry(near.try_clone()?, far.try_clone()?)?;
                carry(far, near)?;
            }
        });
        Ok(Self { address, _accepting: accepting })
    }
}

/// On threads, since tokio's timers would add up to a millisecond each way.
fn carry(mut from: TcpStream, mut to: TcpStream) -> Result<()> {
    to.set_nodelay(true)?;
    let (sender, under_way) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(read @ 1..) = from.read(&mut buffer)
            && sender.send((Instant::now() + ROUND_TRIP / 2, buffer[..read].to_vec())).is_ok()
        {
        }
    });
    thread::spawn(move || {
        let _ = under_way.iter().try_for_each(|(due, bytes): (Instant, Vec<u8>)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        });
        to.shutdown(Shutdown::Both)
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn an_echo_comes_whole_and_no_sooner_than_the_round_trip() {
        let echo = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let distance = Distance::to(echo.local_addr().unwrap()).await.unwrap();
        let mut near = tokio::net::TcpStream::connect(distance.address).await.unwrap();
        let (mut far, _) = echo.accept().await.unwrap();

        let began = Instant::now();
        near.write_u64(7).await.unwrap();
        let number = far.read_u64().await.unwrap();
        far.write_u64(number).await.unwrap();
        assert_eq!(near.read_u64().await.unwrap(), 7);
        assert!(began.elapsed() >= ROUND_TRIP);
    }
}
