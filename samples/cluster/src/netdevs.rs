// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The virtio-net devices of RoCE ports: plugging them in, and setting their carrier.

use crate::{emulator::hca_socket, machine::ROOT_PORT, qmp::Monitor};
use anyhow::Result;
use ferro_control::network::{format_mac, netdev_socket_suffix, port_mac, Carrier};
use ferro_control::Shape;
use serde_json::json;
use std::sync::{Arc, Mutex};

pub struct Netdevs {
    shape: Shape,
    /// The monitor of each node whose devices are plugged in.
    monitors: Vec<Mutex<Option<Arc<Monitor>>>>,
}

impl Netdevs {
    pub fn new(shape: Shape) -> Self {
        let monitors = shape.node_numbers().map(|_| Mutex::default()).collect();
        Self { shape, monitors }
    }

    /// They are further functions of the HCA's card, and must be there before its function 0.
    pub fn plug(&self, index: usize, monitor: &Arc<Monitor>) -> Result<()> {
        // The emulator may announce a pulled cable as soon as QEMU connects.
        let mut known = self.monitors[index].lock().unwrap();
        for port in 1..=self.shape.ports() {
            let path = hca_socket(index) + &netdev_socket_suffix(port);
            let backend = json!({
                "type": "stream",
                "id": format!("cable{port}"),
                "server": false,
                "addr": { "type": "unix", "path": path },
            });
            let device = json!({
                "driver": "virtio-net-pci",
                "id": format!("eth{port}"),
                "bus": ROOT_PORT,
                "addr": format!("0.{port}"),
                "netdev": backend["id"],
                "mac": format_mac(port_mac(self.shape.first_node + index, port)),
                "romfile": "",
            });
            monitor.execute("netdev_add", backend)?;
            monitor.execute("device_add", device)?;
        }
        *known = Some(monitor.clone());
        Ok(())
    }

    pub fn set_carrier(&self, Carrier { node, port, is_on }: Carrier) {
        if let Some(monitor) = &*self.monitors[node - self.shape.first_node].lock().unwrap() {
            // This fails only for a guest that has stopped.
            _ = monitor.execute(
                "set_link",
                json!({ "name": format!("eth{port}"), "up": is_on }),
            );
        }
    }
}
