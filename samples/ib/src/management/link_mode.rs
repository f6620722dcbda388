// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The widths and speeds at which a link can train.

use std::{fmt, str::FromStr};

/// The number of a link's physical lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Width {
    X1 = 1,
    X2 = 2,
    X4 = 4,
    X8 = 8,
    X12 = 12,
}

impl Width {
    pub const ALL: [Self; 5] = [Self::X1, Self::X2, Self::X4, Self::X8, Self::X12];

    /// Its bit in PortInfo, and its code in the verbs.
    pub fn bit(self) -> u8 {
        match self {
            Self::X1 => 1,
            Self::X4 => 2,
            Self::X8 => 4,
            Self::X12 => 8,
            Self::X2 => 16,
        }
    }
}

/// The signalling of one physical lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Speed {
    Sdr,
    Ddr,
    Qdr,
    Fdr10,
    Fdr,
    Edr,
    Hdr,
    Ndr,
    Xdr,
}

/// Each speed's name, the Mb/s by which it is known, and the Mb/s that its line code leaves.
const SPEEDS: [(&str, u64, u64); 9] = [
    ("SDR", 2_500, 2_000),
    ("DDR", 5_000, 4_000),
    ("QDR", 10_000, 8_000),
    ("FDR10", 10_000, 10_000),
    ("FDR", 14_000, 13_636),
    ("EDR", 25_000, 25_000),
    ("HDR", 50_000, 50_000),
    ("NDR", 100_000, 100_000),
    ("XDR", 200_000, 200_000),
];

impl Speed {
    pub const ALL: [Self; 9] = {
        use Speed::*;
        [Sdr, Ddr, Qdr, Fdr10, Fdr, Edr, Hdr, Ndr, Xdr]
    };

    /// Its code in the verbs.
    pub fn bit(self) -> u16 {
        1 << self as u8
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkMode {
    pub width: Width,
    pub speed: Speed,
}

impl LinkMode {
    pub const DEFAULT: Self = Self {
        width: Width::X4,
        speed: Speed::Qdr,
    };
    pub const FASTEST: Self = Self {
        width: Width::X12,
        speed: Speed::Xdr,
    };

    /// The lesser width, at the lesser speed.
    pub fn min(self, other: Self) -> Self {
        Self {
            width: self.width.min(other.width),
            speed: self.speed.min(other.speed),
        }
    }

    /// The greater width, at the greater speed.
    pub fn max(self, other: Self) -> Self {
        Self {
            width: self.width.max(other.width),
            speed: self.speed.max(other.speed),
        }
    }

    /// The bits per second by which it is known, and which a static rate is compared with.
    #[inline]
    pub fn nominal_rate(self) -> u64 {
        self.width as u64 * SPEEDS[self.speed as usize].1 * 1_000_000
    }

    /// The bits per second that are left for packets.
    pub fn data_rate(self) -> u64 {
        self.width as u64 * SPEEDS[self.speed as usize].2 * 1_000_000
    }
}

/// The bits per second of a static rate's code. `None` stands for the port's own rate.
#[inline]
pub fn static_rate(code: u8) -> Option<u64> {
    const FROM_CODE_2: [u64; 24] = [
        2_500, 10_000, 30_000, 5_000, 20_000, 40_000, 60_000, 80_000, 120_000, 14_000, 56_000,
        112_000, 168_000, 25_000, 100_000, 200_000, 300_000, 28_000, 50_000, 400_000, 600_000,
        800_000, 1_200_000, 1_600_000,
    ];
    Some(FROM_CODE_2.get(usize::from(code).checked_sub(2)?)? * 1_000_000)
}

impl fmt::Display for Width {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x", *self as u8)
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(SPEEDS[*self as usize].0)
    }
}

impl fmt::Display for LinkMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.width, self.speed)
    }
}

impl FromStr for Width {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lanes = text.trim_end_matches(['x', 'X']).parse();
        (Self::ALL.into_iter().find(|&one| lanes == Ok(one as u8)))
            .ok_or_else(|| format!("a width is 1x, 2x, 4x, 8x or 12x; not {text:?}"))
    }
}

impl FromStr for Speed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names = SPEEDS.map(|speed| speed.0);
        let found = names.iter().position(|one| one.eq_ignore_ascii_case(text));
        (found.map(|index| Self::ALL[index]))
            .ok_or_else(|| format!("a speed is one of {}; not {text:?}", names.join(", ")))
    }
}

impl FromStr for LinkMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (width, speed) = (text.split_once(['x', 'X']))
            .ok_or_else(|| format!("expected a width and a speed, such as 4xEDR; not {text:?}"))?;
        Ok(Self {
            width: width.parse()?,
            speed: speed.parse()?,
        })
    }
}
