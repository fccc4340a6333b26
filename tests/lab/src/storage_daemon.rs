//! QEMU's storage daemon, as a vhost-user-blk back end.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Process, sh, wait_until};

/// One image, behind a socket with two queues.
pub struct StorageDaemon {
    pub process: Process,
    folder: TempDir,
    format: &'static str,
    file_options: &'static str,
}

impl StorageDaemon {
    /// On tmpfs. `format` is `raw` or `qcow2`. `options` are added to the export's, each after a
    /// comma.
    pub fn start(format: &'static str, size: u64, options: &str) -> Self {
        Self::start_in("/dev/shm", "", format, size, options)
    }

    /// On the drive that holds `parent`, with no page cache in between, as SPDK serves one.
    pub fn start_on_drive(parent: &str, size: u64) -> Self {
        Self::start_in(parent, ",cache.direct=on,aio=native", "raw", size, "")
    }

    fn start_in(
        parent: &str,
        file_options: &'static str,
        format: &'static str,
        size: u64,
        options: &str,
    ) -> Self {
        let folder = TempDir::with_prefix_in("vhost-", parent).expect("create a folder");
        sh(format!("qemu-img create -f {format} {}/image {size}", folder.path().display()));
        Self {
            process: launch(&folder, file_options, format, options),
            folder,
            format,
            file_options,
        }
    }

    /// Kills it if it runs, and starts it again.
    pub fn restart(&mut self, options: &str) {
        if self.process.is_running() {
            self.process.kill();
        }
        self.process = launch(&self.folder, self.file_options, self.format, options);
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("socket")
    }

    pub fn image(&self) -> PathBuf {
        self.folder.path().join("image")
    }

    /// A `[[bdev]]` table named `disk`, to which more keys may be added.
    pub fn bdev(&self) -> String {
        format!("[[bdev]]\nname = 'disk'\nkind = 'vhost-user'\npath = {:?}\n", self.socket())
    }
}

fn launch(folder: &TempDir, file_options: &str, format: &str, options: &str) -> Process {
    let dir = folder.path().display();
    let mut process = Process::spawn(format!(
        "qemu-storage-daemon --blockdev driver=file,node-name=file,filename={dir}/image,discard=unmap{file_options} \
         --blockdev driver={format},node-name=disk,file=file,discard=unmap \
         --export type=vhost-user-blk,id=export,node-name=disk,addr.type=unix,addr.path={dir}/socket,writable=on,num-queues=2{options}"
    ));
    wait_until("the back end's socket", || {
        assert!(process.is_running(), "{}", process.log());
        UnixStream::connect(folder.path().join("socket")).is_ok()
    });
    process
}
