//! RBD images.

use millrace_bdev::*;
use millrace_lab::Ceph;

use crate::{SIZE, conforms};

#[test]
#[ignore = "it needs Ceph: ./dev soak ceph"]
fn rbd_images_conform() {
    let ceph = Ceph::start("memstore");
    for (block_len, features) in [(512, ""), (4096, "--image-feature layering --object-size 1M")] {
        ceph.run(format!("rbd create --size {SIZE}B {features} image{block_len}"));
        let settings = RbdSettings {
            pool: "rbd".into(),
            namespace: String::new(),
            image: format!("image{block_len}"),
            user: "gateway".into(),
            conf: Some(ceph.conf()),
            options: Default::default(),
            block_len,
            read_only: false,
            gateway_id: 1,
            timeout: DEFAULT_TIMEOUT,
        };
        conforms(RbdDisk::connect(settings).unwrap(), true, |disk, size| disk.grow(size).unwrap());
    }
}
