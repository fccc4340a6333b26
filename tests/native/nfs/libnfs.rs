//! libnfs's tools.

use std::fs;

use millrace_lab::sh;

use super::Served;

#[test]
fn files_are_copied_listed_and_read() {
    let served = Served::new();
    let (port, export, scratch) =
        (served.port, served.export.display(), served.folder.path().display());
    fs::create_dir(served.export.join("below")).unwrap();
    let url =
        |path: &str| format!("'nfs://127.0.0.1{export}{path}?nfsport={port}&mountport={port}'");
    sh(format!("head -c 5000003 /dev/urandom >{scratch}/data"));
    sh(format!("timeout 60 nfs-cp {scratch}/data {}", url("/below/copy")));
    sh(format!("cmp {scratch}/data {export}/below/copy"));
    sh(format!("timeout 60 nfs-cat {} | cmp - {scratch}/data", url("/below/copy")));
    sh(format!("cd {export}; seq 3000 | xargs touch"));
    let listing = sh(format!("timeout 60 nfs-ls -R {}", url("")));
    assert_eq!(listing.lines().count(), 3002);
    assert!(listing.contains("5000003 below/copy"), "{listing}");
}
