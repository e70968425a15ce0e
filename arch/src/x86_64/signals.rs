//! How devices interrupt the guest, and how the guest wakes them without an exit.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use calve_devices::virtio::{Hypervisor, IoEventFd};
use kvm_bindings::{
    kvm_ioeventfd, kvm_ioeventfd_flag_nr_datamatch, kvm_ioeventfd_flag_nr_deassign, kvm_msi,
};
use vmm_sys_util::ioctl::ioctl_with_ref;

use super::Vm;
use super::ioctls::IOEVENTFD;

impl Vm {
    /// Raises an edge-triggered interrupt. It has reached the guest's interrupt controller when
    /// this returns, so no snapshot can miss it.
    pub(super) fn pulse(&self, irq: u32) {
        for level in [true, false] {
            // This fails only without an irqchip, and every `Vm` has one.
            let _ = self.fd.set_irq_line(irq, level);
        }
    }

    /// Has KVM signal an eventfd, with no exit, when the guest writes to a register, or stop that.
    pub(super) fn set_ioeventfd(
        &self,
        IoEventFd { address, value, fd }: IoEventFd<'_>,
        is_on: bool,
    ) -> io::Result<()> {
        let mut request = kvm_ioeventfd { addr: address, fd: fd.as_raw_fd(), ..Default::default() };
        if let Some(value) = value {
            request.datamatch = value.into();
            request.len = 4;
            request.flags = 1 << kvm_ioeventfd_flag_nr_datamatch;
        }
        request.flags |= u32::from(!is_on) << kvm_ioeventfd_flag_nr_deassign;
        self.ioeventfd(&request)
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

impl Hypervisor for Vm {
    fn send_message(&self, address: u64, data: u32) {
        let (address_lo, address_hi) = (address as u32, (address >> 32) as u32);
        // The guest chose the address. If no local APIC is there, the message is lost.
        let _ = self.fd.signal_msi(kvm_msi { address_lo, address_hi, data, ..Default::default() });
    }

    fn set_doorbell(&self, address: u64, fd: BorrowedFd<'_>, is_on: bool) {
        let flags = if is_on { 0 } else { 1 << kvm_ioeventfd_flag_nr_deassign };
        let request =
            kvm_ioeventfd { addr: address, fd: fd.as_raw_fd(), flags, ..Default::default() };
        // If KVM refuses, the write exits to the device, which is only slower.
        let _ = self.ioeventfd(&request);
    }
}
