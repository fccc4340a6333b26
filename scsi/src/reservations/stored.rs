//! Reservations on stable storage.
//!
//! They are always stored, because hosts ride through a restart of the daemon and would never
//! learn that their fence was gone. Only a restart of the machine counts as a loss of power.

use std::io;

use serde::{Deserialize, Serialize};

use super::{Kind, Path, Reservation, Reservations};
use crate::Persistence;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    version: u32,
    boot_id: String,
    aptpl: bool,
    generation: u32,
    reservation: Option<Kind>,
    registrants: Vec<Registrant>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Registrant {
    /// In hex, as is the key.
    initiator: String,
    port: u16,
    key: String,
    holder: bool,
}

impl Persistence {
    pub(crate) fn save_reservations(&self, reservations: &Reservations) -> io::Result<()> {
        let registrants = reservations.keys.iter().map(|(path, key)| Registrant {
            initiator: format!("{:032x}", u128::from_be_bytes(path.initiator)),
            port: path.port,
            key: format!("{key:x}"),
            holder: reservations.is_holder(*path),
        });
        self.reservations.save(&serde_json::to_vec_pretty(&Stored {
            version: VERSION,
            boot_id: self.boot_id.clone(),
            aptpl: reservations.persist,
            generation: reservations.generation,
            reservation: reservations.reservation.map(|it| it.kind),
            registrants: registrants.collect(),
        })?)
    }

    pub(crate) fn load_reservations(&self) -> io::Result<Reservations> {
        let Some(bytes) = self.reservations.load()? else { return Ok(Reservations::default()) };
        self.decode(&bytes).map_err(|why| {
            let mend = "restore it, or delete it to drop the disk's reservations";
            let message =
                format!("cannot read the reservations in {:?}: {why}; {mend}", self.reservations);
            io::Error::new(io::ErrorKind::InvalidData, message)
        })
    }

    fn decode(&self, bytes: &[u8]) -> Result<Reservations, Box<dyn std::error::Error>> {
        let record: Stored = serde_json::from_slice(bytes)?;
        if record.version != VERSION {
            return Err(format!("its version is {}, not {VERSION}", record.version).into());
        }
        let mut reservations = Reservations { persist: record.aptpl, ..Reservations::default() };
        if record.boot_id == self.boot_id {
            reservations.generation = record.generation;
        } else if !record.aptpl {
            return Ok(reservations);
        }
        for Registrant { initiator, port, key, holder } in record.registrants {
            let path =
                Path { initiator: u128::from_str_radix(&initiator, 16)?.to_be_bytes(), port };
            reservations.keys.insert(path, u64::from_str_radix(&key, 16)?);
            if holder {
                reservations.reservation =
                    record.reservation.map(|kind| Reservation::new(kind, path));
            }
        }
        match record.reservation.is_some() == reservations.reservation.is_some() {
            true => Ok(reservations),
            false => Err("its reservation has no holder".into()),
        }
    }
}
