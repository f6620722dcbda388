// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Binding the driver, which probes in the thread that asks for it.

use crate::{
    injector::Injector,
    trial::{Sweep, Trial},
};
use anyhow::{ensure, Context, Result};
use ferro_stress::{
    loopback::{wait_for, Loopback},
    resources::{Counts, ResourceCounter},
};
use ferro_verbs::{Context as Device, QpType};
use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

const DRIVER: &str = "/sys/bus/pci/drivers/ferro";
/// This count depends on where the kernel finds pages for its own rings.
const EXTENTS: &str = "device extents";

/// The HCA's PCI function, and the counts while it is bound and idle.
pub struct PciFunction<'a> {
    resources: &'a ResourceCounter,
    address: String,
    idle: Counts,
}

impl<'a> PciFunction<'a> {
    pub fn new(resources: &'a ResourceCounter) -> Result<Self> {
        let link = fs::read_link(Device::open(None)?.sysfs().join("device"))?;
        let address = link.file_name().context("no PCI address")?;
        Ok(Self {
            resources,
            address: address.to_string_lossy().into(),
            idle: resources.snapshot()?.without(EXTENTS),
        })
    }

    /// A file of port 1, whatever the device is called.
    fn read_port(&self, file: &str) -> Result<String> {
        let mut devices = fs::read_dir(format!("{DRIVER}/{}/infiniband", self.address))?;
        let device = devices.next().context("there is no device")??.path();
        Ok(fs::read_to_string(device.join("ports/1").join(file))?)
    }

    pub fn unbind(&self) -> Result<()> {
        fs::write(format!("{DRIVER}/unbind"), &self.address).context("cannot unbind")?;
        self.is_unbound()
    }

    fn is_unbound(&self) -> Result<()> {
        let address = &self.address;
        for path in [
            format!("/sys/bus/pci/devices/{address}/infiniband"),
            format!("{DRIVER}/{address}"),
            format!("/sys/kernel/debug/ferro-{address}"),
            format!("/sys/bus/pci/devices/{address}/msi_irqs"),
        ] {
            ensure!(!Path::new(&path).exists(), "{path} is left");
        }
        let contexts = self.resources.snapshot()?.of("device contexts");
        ensure!(contexts == 0, "the device is left running");
        Ok(())
    }

    /// Binds the driver, which must work and hold as much as it did at first.
    pub fn restore(&self) -> Result<()> {
        fs::write(format!("{DRIVER}/bind"), &self.address).context("cannot bind")?;
        wait_for("an active port", || {
            let state = self.read_port("state")?;
            Ok(state.contains("ACTIVE").then_some(()))
        })?;
        let loopback = Loopback::open()?;
        loopback.echo(&loopback.self_connected_qp(QpType::RC)?, None)?;
        drop(loopback);
        (self.resources.snapshot()?.without(EXTENTS)).must_equal(&self.idle)
    }

    /// Starts and ends unbound.
    fn probe(&self, trial: &Trial) -> Result<()> {
        let mut file = File::options().write(true).open(format!("{DRIVER}/bind"))?;
        let outcome = trial.attempt(|| {
            let written = file.write_all(self.address.as_bytes());
            written.map_err(|error| error.raw_os_error().unwrap_or(0))
        })?;
        if outcome.is_err() {
            return self.is_unbound();
        }
        // ib_core carries on without a client that failed, so only the driver itself must work.
        self.read_port("lid").context("the port is mute")?;
        self.unbind()
    }
}

pub fn run(sweep: &mut Sweep, name: &str, injector: &dyn Injector) -> Result<()> {
    let resources = sweep.resources.clone();
    let function = PciFunction::new(&resources)?;
    function.unbind()?;
    sweep.run(name, injector, |trial| function.probe(trial))?;
    function.restore()
}

/// Fails only the first step, which must fail the probe.
pub fn fail_first(resources: &ResourceCounter, injector: &dyn Injector) -> Result<()> {
    let function = PciFunction::new(resources)?;
    function.unbind()?;
    let trial = Trial::new(resources, injector, Some(1));
    function.probe(&trial)?;
    ensure!(trial.did_fail(), "probe outlived its first command");
    function.restore()
}
