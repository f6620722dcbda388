// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The widths and speeds that a port supports, is allowed to use, and has trained at.

use super::ManagedPort;
use crate::{
    management::{port_info as info, LinkMode, Query, Speed, Width},
    wire::mad::Field,
};

/// IsExtendedSpeedsSupported, and IsCapabilityMask2Supported.
const EXTENDED_SPEEDS: u32 = 1 << 14;
const HAS_CAPABILITIES_2: u32 = 1 << 15;

/// FDR10 is no standard speed, so Mellanox's ExtendedPortInfo has it.
const FDR10_SUPPORTED: Field = Field(63, 1);
const FDR10_ENABLED: Field = Field(95, 1);
const FDR10_ACTIVE: Field = Field(127, 1);

/// The supported, enabled and active fields of PortInfo that have a speed, and its bit in them.
fn fields_of(speed: Speed) -> ([Field; 3], u64) {
    match speed {
        Speed::Sdr | Speed::Ddr | Speed::Qdr => (info::SPEEDS, speed.bit().into()),
        Speed::Fdr10 => fields_of(Speed::Qdr),
        Speed::Xdr => (info::EXTENDED_SPEEDS_2, info::XDR),
        _ => (
            info::EXTENDED_SPEEDS,
            (speed.bit() / Speed::Fdr.bit()).into(),
        ),
    }
}

impl ManagedPort {
    /// Makes the port support and enable this mode and all lesser ones.
    pub(super) fn support(&mut self, best: LinkMode) {
        // 2X came with HDR.
        let has_2x = best.speed >= Speed::Hdr || best.width == Width::X2;
        let is_supported = |&width: &Width| width <= best.width && (width != Width::X2 || has_2x);
        let widths = Width::ALL.into_iter().filter(is_supported).map(Width::bit);
        let widths = widths.sum::<u8>().into();
        self.set(info::WIDTH_SUPPORTED, widths);
        self.set(info::WIDTH_ENABLED, widths);
        for speed in Speed::ALL.into_iter().filter(|&speed| speed <= best.speed) {
            let ([supported, enabled, _], bit) = fields_of(speed);
            self.set(supported, self.get(supported) | bit);
            self.set(enabled, self.get(supported));
        }
        let capabilities_2 = [
            (has_2x, 0x10),
            (best.speed >= Speed::Hdr, 0x20),
            (best.speed >= Speed::Ndr, 0x400),
            (best.speed >= Speed::Xdr, 0x1800),
        ];
        let capabilities_2 = capabilities_2.map(|(has, bits)| u64::from(has) * bits);
        self.set(info::CAPABILITIES_2, capabilities_2.iter().sum());
        self.fixed_capabilities |= (u32::from(best.speed >= Speed::Fdr) * EXTENDED_SPEEDS)
            | (u32::from(has_2x) * HAS_CAPABILITIES_2);
        self.is_fdr10_enabled = (best.speed == Speed::Fdr10).then_some(true);
        self.set_mode(best);
    }

    /// The best mode that both ends of a link enable, if there is any.
    pub fn common_mode(&self, other: &Self) -> Option<LinkMode> {
        let enables = |port: &Self, speed| {
            let ([_, enabled, _], bit) = fields_of(speed);
            match speed {
                Speed::Fdr10 => port.is_fdr10_enabled == Some(true),
                _ => port.get(enabled) & bit != 0,
            }
        };
        let widths = (self.get(info::WIDTH_ENABLED) & other.get(info::WIDTH_ENABLED)) as u8;
        Some(LinkMode {
            width: (Width::ALL.into_iter()).rfind(|width| widths & width.bit() != 0)?,
            speed: (Speed::ALL.into_iter()).rfind(|&it| enables(self, it) && enables(other, it))?,
        })
    }

    /// What the link last trained at.
    #[inline]
    pub fn mode(&self) -> LinkMode {
        self.mode
    }

    pub fn set_mode(&mut self, mode: LinkMode) {
        self.mode = mode;
        self.set(info::WIDTH_ACTIVE, mode.width.bit().into());
        // Tools that lack a later field see the best speed that the earlier ones can tell.
        for ceiling in [Speed::Qdr, Speed::Ndr, Speed::Xdr] {
            let ([.., active], _) = fields_of(ceiling);
            let ([.., field], bit) = fields_of(mode.speed.min(ceiling));
            self.set(active, if field == active { bit } else { 0 });
        }
    }

    /// Executes a Get or a Set of Mellanox's ExtendedPortInfo.
    pub(in crate::management) fn vendor_port_info(&mut self, query: Query, data: &mut [u8]) {
        if let Some(is_enabled) = self.is_fdr10_enabled.as_mut().filter(|_| query.is_set) {
            *is_enabled = FDR10_ENABLED.get(data) != 0;
        }
        data.fill(0);
        FDR10_SUPPORTED.set(data, self.is_fdr10_enabled.is_some().into());
        FDR10_ENABLED.set(data, (self.is_fdr10_enabled == Some(true)).into());
        FDR10_ACTIVE.set(data, (self.mode.speed == Speed::Fdr10).into());
    }
}
