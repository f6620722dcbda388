// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The kernel's own consumers: NVMe over Fabrics and NFS, on the stock and the debug kernel.

use super::cm;
use crate::harness::Harness;
use crate::support::service::{by_rdma, SERVER};
use crate::support::traffic::Flow;
use crate::support::{checked, contains_in_order, managed};
use anyhow::{ensure, Context, Result};
use ferro_cluster::{Cluster, Node};
use std::time::Duration;

const MIB: u64 = 1 << 20;
const DATA_MIB: u64 = 8;
const TIMEOUT: Duration = Duration::from_secs(300);
const SUBSYSTEM: &str = "nqn.2026-01.test:ferro";

/// Exports a RAM disk at an IP address, one of each family at most.
pub fn export_disk(node: &Node, address: &str) -> Result<()> {
    let version = if address.contains(':') { 6 } else { 4 };
    node.shell(&format!(
        "disk=subsystems/{SUBSYSTEM}
         cd /sys/kernel/config/nvmet 2>/dev/null || {{
             modprobe brd rd_nr=1 rd_size={kib}; modprobe nvmet-rdma
             mount -t configfs configfs /sys/kernel/config; cd /sys/kernel/config/nvmet
             mkdir $disk $disk/namespaces/1; echo 1 >$disk/attr_allow_any_host
             printf /dev/ram0 >$disk/namespaces/1/device_path; echo 1 >$disk/namespaces/1/enable
         }}
         [ ! -e ports/{version} ] || exit 0
         mkdir ports/{version}; cd ports/{version}; echo rdma >addr_trtype; echo ipv{version} >addr_adrfam
         echo {address} >addr_traddr; echo 4420 >addr_trsvcid
         ln -s /sys/kernel/config/nvmet/$disk subsystems/",
        kib = DATA_MIB << 10
    ))?;
    Ok(())
}

/// Connects to the disk of the node with that index, with further options of `nvme connect`.
pub fn connect(host: &Node, target: usize, options: &str) -> Result<()> {
    connect_to(host, &format!("198.51.100.{}", target + 1), options)
}

pub fn connect_to(host: &Node, address: &str, options: &str) -> Result<()> {
    // Guests that share a busy host could miss the default keep-alive time of 5 s.
    host.shell(&format!(
        "modprobe nvme-rdma
         nvme connect -t rdma -a {address} -n {SUBSYSTEM} --keep-alive-tmo 60 {options}
         until [ -b /dev/nvme?n1 ]; do sleep 0.05; done"
    ))?;
    Ok(())
}

pub fn disconnect(host: &Node) -> Result<()> {
    let output = host.run(["nvme", "disconnect", "-n", SUBSYSTEM])?;
    contains_in_order(&output, &["disconnected 1 controller"])
}

/// Gives node1 a disk of node0's, as `/dev/nvme0n1`.
pub fn attach_disk(cluster: &Cluster) -> Result<()> {
    export_disk(&cluster.nodes[0], SERVER)?;
    connect(&cluster.nodes[1], 0, "")
}

pub fn detach_disk(cluster: &Cluster) -> Result<()> {
    disconnect(&cluster.nodes[1])
}

/// What [`verify_disk`] moves in each direction.
pub fn disk_flows() -> [Flow; 2] {
    [Flow::new(DATA_MIB, MIB); 2]
}

pub fn nvme(cluster: &Cluster) -> Result<()> {
    attach_disk(cluster)?;
    by_rdma(cluster, disk_flows(), || {
        verify_disk(&cluster.nodes[0], &cluster.nodes[1])
    })?;
    detach_disk(cluster)
}

/// fio reads back what it wrote. Comparing the two ends shows that it went to the right place.
pub fn verify_disk(target: &Node, host: &Node) -> Result<()> {
    host.shell(
        "fio --name=check --filename=/dev/nvme0n1 --direct=1 --ioengine=libaio --iodepth=16 \
             --rw=randwrite --bsrange=4k-256k --verify=crc32c --verify_fatal=1 \
             --verify_state_save=0",
    )?;
    // The target writes past its own page cache, so that must be avoided too.
    let sum = |disk| format!("dd if=/dev/{disk} bs=1M iflag=direct status=none | md5sum");
    let (there, here) = (target.shell(&sum("ram0"))?, host.shell(&sum("nvme0n1"))?);
    ensure!(
        here == there,
        "the host reads {here} and the target has {there}"
    );
    // A reconnection would hide a failure.
    let log = host.shell("dmesg | grep -E 'nvme.*(error recovery|timeout|failed)' || true")?;
    ensure!(log.is_empty(), "the host had trouble:\n{log}");
    Ok(())
}

/// The file is read back through a new mount, which has no cache.
pub fn nfs(cluster: &Cluster) -> Result<()> {
    let [server, client] = [&cluster.nodes[0], &cluster.nodes[1]];
    server.shell(
        "modprobe --all nfsd rpcrdma; mount -t nfsd nfsd /proc/fs/nfsd
         mount --mkdir -t tmpfs export /srv/export
         exportfs -i -o rw,fsid=0,insecure,no_root_squash,no_subtree_check '*:/srv/export'
         rpc.mountd -N 3; rpc.nfsd -N 3 -G 10 --rdma=20049 2",
    )?;
    let sums = by_rdma(cluster, [Flow::new(DATA_MIB, MIB); 2], || {
        client.shell(&format!(
            "modprobe --all rpcrdma nfsv4
             attach() {{ mount -t nfs -o vers=4.2,proto=rdma,port=20049 {SERVER}:/ /mnt; }}
             head -c {bytes} /dev/urandom >file; md5sum <file
             attach; cp file /mnt; umount /mnt; rm file
             attach; md5sum </mnt/file; umount /mnt",
            bytes = DATA_MIB * MIB + 1
        ))
    })?;
    let stored = server.shell("md5sum </srv/export/file; rpc.nfsd 0")?;
    ensure!(
        sums == stored.repeat(2),
        "the checksums of what was written and read are\n{sums}but the server has\n{stored}"
    );
    Ok(())
}

/// Once the driver has given up on its device, its consumers must still shut down.
fn reset_under_load(cluster: &Cluster) -> Result<()> {
    let host = &cluster.nodes[1];
    attach_disk(cluster)?;
    let load = host.start([
        "sh",
        "-c",
        "again() { while dd \"$@\" bs=256k count=16 status=none; do :; done; }
         again if=/dev/zero of=/dev/nvme0n1 oflag=direct conv=nocreat &
         again if=/dev/nvme0n1 of=/dev/null iflag=direct; wait",
    ])?;
    host.shell(
        "cd /sys/class/infiniband/ferro0/ports/1/hw_counters; echo 0 >lifespan; read start <rx_bytes
         until read now <rx_bytes; [ $((now - start)) -gt 2000000 ]; do sleep 0.05; done
         cd /sys/kernel/debug/ferro-*; echo 1 >reset",
    )?;

    detach_disk(cluster)?;
    load.wait(TIMEOUT).context("the I/O did not fail")?;
    host.run(["rmmod", "ferro"]).map(drop)
}

/// Gives a static subnet OpenSM and IPoIB, unless it has them. That saves booting new guests.
fn add_manager(cluster: &Cluster) -> Result<()> {
    let script = "grep -q SM=static /etc/ferro-cluster || exit 0
        sed -i s/SM=static/SM=opensm/ /etc/ferro-cluster
        ferro-up subnet; ferro-await --timeout=0 ipoib";
    let join = |node: &Node| {
        node.start(["sh", "-ec", script])?
            .wait(3 * TIMEOUT)?
            .success()
    };
    cluster.on_each(join).map(drop)
}

pub fn cases(harness: &mut Harness) -> Result<()> {
    // These take over the debug guests of the suites before, and leave node1 without a driver.
    let last: [(_, cm::Case); 2] = [("nvme", nvme), ("reset-under-load", reset_under_load)];
    for (name, case) in cm::CORE.into_iter().chain(last) {
        harness.guest_case(
            &format!("debug/{name}"),
            &checked::static_pair(),
            |cluster| add_manager(cluster).and_then(|()| case(cluster)),
        );
    }
    harness.shut_down();

    harness.guest_case("stock/nvme", &managed(2), nvme);
    harness.guest_case("stock/nfs", &managed(2), nfs);
    Ok(())
}
