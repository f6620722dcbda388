// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Link and device faults, injected through Ferro's files in debugfs and sysfs.

use crate::{
    device::{wait_for, Device},
    runner::Result,
};
use ferro_verbs::{Context, PortState};
use std::{
    fs,
    path::{Path, PathBuf},
};

pub struct Control {
    context: Context,
    pci_address: String,
    debugfs: PathBuf,
}

/// A link that is down. It comes up when this drops.
pub struct Outage<'a> {
    control: &'a Control,
    port: u8,
}

fn write(path: &Path, text: &str) -> Result {
    Ok(fs::write(path, text)
        .map_err(|error| format!("writing {text:?} to {}: {error}", path.display()))?)
}

pub fn await_port(context: &Context, port: u8, state: PortState) {
    let reached = || context.port(port).is_ok_and(|attr| attr.state == state.0);
    wait_for("the port's state", || reached().then_some(()));
}

impl Control {
    pub fn of(dev: &Device) -> Result<Self> {
        dev.require_ferro()?;
        let function = fs::read_link(dev.context.sysfs().join("device"))?;
        let pci_address = function
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let debugfs = format!("/sys/kernel/debug/ferro-{pci_address}").into();
        Ok(Self {
            context: dev.context.clone(),
            pci_address,
            debugfs,
        })
    }

    pub fn take_down(&self, port: u8) -> Result<Outage<'_>> {
        write(&self.debugfs.join("link"), &format!("{port} down"))?;
        let outage = Outage {
            control: self,
            port,
        };
        await_port(&self.context, port, PortState::DOWN);
        Ok(outage)
    }

    /// Resets the device without telling its users.
    pub fn reset(&self) -> Result {
        write(&self.debugfs.join("reset"), "1")
    }

    /// Unbinds and rebinds the driver, and returns the device's new name.
    pub fn rebind(self) -> Result<String> {
        let driver = Path::new("/sys/bus/pci/drivers/ferro");
        write(&driver.join("unbind"), &self.pci_address)?;
        write(&driver.join("bind"), &self.pci_address)?;
        let entry = fs::read_dir(driver.join(&self.pci_address).join("infiniband"))?.next();
        Ok(entry
            .ok_or("no device came back")??
            .file_name()
            .to_string_lossy()
            .into_owned())
    }
}

impl Drop for Outage<'_> {
    fn drop(&mut self) {
        let Control {
            context, debugfs, ..
        } = self.control;
        write(&debugfs.join("link"), &format!("{} up", self.port)).unwrap();
        await_port(context, self.port, PortState::ACTIVE);
    }
}
