//! How devices interrupt the guest, and how the guest wakes them without an exit.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use kvm_bindings::{
    kvm_ioeventfd, kvm_ioeventfd_flag_nr_datamatch, kvm_ioeventfd_flag_nr_deassign, kvm_msi,
};
use vmm_sys_util::ioctl::ioctl_with_ref;

use super::Vm;
use super::ioctls::IOEVENTFD;
use crate::error::{During, Result};

impl Vm {
    /// One of the guest's interrupt lines.
    pub fn irq_line(self: &Arc<Self>, irq: u32) -> IrqLine {
        IrqLine { vm: self.clone(), irq }
    }

    /// Delivers a message-signalled interrupt. It has reached a local APIC when this returns, so
    /// no snapshot can miss it.
    pub fn send_message(&self, address: u64, data: u32) {
        let (address_lo, address_hi) = (address as u32, (address >> 32) as u32);
        // The guest composed it, and a message to nowhere is lost.
        let _ = self.fd.signal_msi(kvm_msi { address_lo, address_hi, data, ..Default::default() });
    }

    /// Has KVM signal the event descriptor `fd`, and stay in the guest, when that writes to
    /// `address`: anything, or just `value` as four bytes.
    pub fn signal_on_write(
        &self,
        address: u64,
        value: Option<u32>,
        fd: BorrowedFd<'_>,
    ) -> Result<()> {
        let mut request = kvm_ioeventfd { addr: address, fd: fd.as_raw_fd(), ..Default::default() };
        if let Some(value) = value {
            (request.datamatch, request.len, request.flags) =
                (value.into(), 4, 1 << kvm_ioeventfd_flag_nr_datamatch);
        }
        self.ioeventfd(&request).during("connect a device's register to KVM")
    }

    /// Undoes [`Self::signal_on_write`] for any value, if that was done.
    pub fn stop_signalling(&self, address: u64, fd: BorrowedFd<'_>) {
        let (fd, flags) = (fd.as_raw_fd(), 1 << kvm_ioeventfd_flag_nr_deassign);
        let _ = self.ioeventfd(&kvm_ioeventfd { addr: address, fd, flags, ..Default::default() });
    }

    #[allow(unsafe_code)]
    fn ioeventfd(&self, request: &kvm_ioeventfd) -> io::Result<()> {
        // SAFETY: KVM only reads the structure.
        match unsafe { ioctl_with_ref(&self.fd, IOEVENTFD, request) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// An edge-triggered interrupt line.
#[derive(Debug)]
pub struct IrqLine {
    vm: Arc<Vm>,
    irq: u32,
}

impl IrqLine {
    /// Raises an interrupt. It has reached the guest's interrupt controller when this returns, so
    /// no snapshot can miss it.
    pub fn pulse(&self) {
        for level in [true, false] {
            // This fails only without an irqchip, and every `Vm` has one.
            let _ = self.vm.fd.set_irq_line(self.irq, level);
        }
    }
}
