//! Prints the start of a remote LUN's first block.
//!
//! `cargo run -p millrace-initiator --example read_block -- srp://192.0.2.1/0`

use std::error::Error;

use millrace_bdev::{Bdev, Request};
use millrace_initiator::{ConnectSettings, LunUrl, RemoteDisk};
use millrace_reactor::{block_on, buffer};

fn main() -> Result<(), Box<dyn Error>> {
    let urls =
        std::env::args().skip(1).map(|url| url.parse()).collect::<Result<Vec<LunUrl>, _>>()?;
    let disk = RemoteDisk::connect(&urls, ConnectSettings::default())?;
    let geometry = disk.geometry();
    println!("{} blocks of {} bytes", geometry.blocks, geometry.block_len);

    // This thread becomes a poller, with a channel of its own to the target.
    block_on(async {
        let channel = disk.open_ready().await?;
        let len = geometry.block_len as usize;
        // Any buffer will do; one from the channel's own cache is not copied.
        let buf = match channel.buffers() {
            Some(cache) => cache.take(len).await?,
            None => buffer(len).await?,
        };
        channel.submit(Request::Read { offset: 0, buf: buf.clone() }).await?;
        println!("{:02x?}", &buf.to_vec()[..16]);
        Ok::<_, Box<dyn Error>>(())
    })?;
    disk.close();
    Ok(())
}
