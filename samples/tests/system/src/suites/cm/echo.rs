// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Each message of connection management, through the example `cm_echo`.

use super::listening;
use super::with_messages;
use super::MESSAGES;
use crate::support::contains_in_order;
use crate::support::service::SERVER;
use crate::support::traffic::Flow;
use anyhow::Result;
use ferro_cluster::{Cluster, Output};

const SIZE: u64 = 8193;

/// Runs a server for that many requests, and `script`, in which `client` starts a client.
fn run(
    cluster: &Cluster,
    port: u16,
    requests: u64,
    messages: u64,
    script: &str,
) -> Result<(Output, Output)> {
    let command = format!("cm_echo --port {port} --size {SIZE} {SERVER}");
    let lines = [
        format!("{command} --listen --count {requests}"),
        format!("client='{command} --count {MESSAGES}'\n{script}"),
    ];
    listening(port, lines, [Flow::new(messages, SIZE); 2]).run(cluster)
}

fn went_through_every_step(server: &Output, client: &Output) -> Result<()> {
    let echoed = format!("echoed {MESSAGES} messages");
    contains_in_order(
        &server.stdout,
        &[
            "CONNECT_REQUEST",
            "ESTABLISHED",
            "DISCONNECTED",
            "TIMEWAIT_EXIT",
            &echoed,
        ],
    )?;
    contains_in_order(
        &client.stdout,
        &[
            "CONNECT_RESPONSE",
            "every byte correct",
            "DISCONNECTED",
            "TIMEWAIT_EXIT",
        ],
    )
}

pub fn in_order(cluster: &Cluster) -> Result<()> {
    let messages = [
        "cm_rx_msgs/req",
        "cm_tx_msgs/rep",
        "cm_rx_msgs/rtu",
        "cm_rx_msgs/dreq",
        "cm_tx_msgs/drep",
    ];
    let (server, client) = with_messages(cluster, messages.map(|file| (file, 1)), || {
        run(cluster, 7120, 1, MESSAGES, "$client")
    })?;
    went_through_every_step(&server, &client)
}

/// The client holds back its RTU until the first echo, so the server must establish the connection
/// on COMM_EST. Its CM then counts the RTU as a duplicate.
pub fn data_before_ready(cluster: &Cluster) -> Result<()> {
    let (server, client) = with_messages(cluster, [("cm_rx_duplicates/rtu", 1)], || {
        run(cluster, 7121, 1, MESSAGES, "$client --late-ready")
    })?;
    contains_in_order(&server.stdout, &["COMM_EST", "ESTABLISHED"])?;
    went_through_every_step(&server, &client)
}

/// The kernel rejects one request and the server another, with its reason. A third is served.
pub fn rejections(cluster: &Cluster) -> Result<()> {
    let script = "$client --port 7099 && exit 1; $client --size 9000 && exit 1; $client";
    let (server, client) = with_messages(cluster, [("cm_tx_msgs/rej", 2)], || {
        run(cluster, 7122, 2, MESSAGES, script)
    })?;
    contains_in_order(
        &client.stderr,
        &["nothing listens there", "may have 8193 bytes, not 9000"],
    )?;
    went_through_every_step(&server, &client)
}

/// The kernel disconnects for a client that dies with its connection up.
pub fn killed_client(cluster: &Cluster) -> Result<()> {
    let script = "counter=/sys/class/infiniband/ferro0/ports/1/hw_counters/rx_bytes
        read start <$counter
        $client --count 4000000000 &
        until read now <$counter; [ $((now - start)) -gt 100000 ]; do sleep 0.05; done
        kill -KILL $!";
    let (server, _) = run(cluster, 7123, 1, 5, script)?;
    contains_in_order(
        &server.stdout,
        &["ESTABLISHED", "DISCONNECTED", "TIMEWAIT_EXIT"],
    )
}

pub fn many_clients(cluster: &Cluster) -> Result<()> {
    let script = "for option in '' --late-ready '' --late-ready '' --late-ready; do
            $client $option & all=\"$all $!\"
        done
        for one in $all; do wait $one; done";
    let (server, _) = run(cluster, 7124, 6, 6 * MESSAGES, script)?;
    contains_in_order(
        &server.stdout,
        &[format!("echoed {MESSAGES} messages").as_str(); 6],
    )
}
