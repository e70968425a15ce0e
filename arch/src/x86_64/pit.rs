//! Keeps KVM's interval timer from turning off AMD's virtual interrupt controller, AVIC.
//!
//! By default KVM makes up for the ticks that a guest has missed. To count those it has to see each
//! end of interrupt, so it does without AVIC for the whole VM.

use std::io;

use kvm_bindings::kvm_reinject_control;
use kvm_ioctls::VmFd;
use vmm_sys_util::ioctl::ioctl_with_ref;

use super::cpuid::{EDX, of_host};
use super::ioctls::REINJECT_CONTROL;

/// Whether this host, which must be AMD's, has AVIC.
pub(super) fn host_has_avic() -> bool {
    const SVM_FEATURES: u32 = 0x8000_000a;
    const AVIC: u32 = 1 << 13;
    of_host(SVM_FEATURES)[EDX] & AVIC != 0
}

/// KVM waits for two grace periods in this call.
#[allow(unsafe_code)]
pub(super) fn stop_reinjecting(vm: &VmFd) -> io::Result<()> {
    // SAFETY: The kernel only reads the structure, whose zeros mean "off".
    match unsafe { ioctl_with_ref(vm, REINJECT_CONTROL, &kvm_reinject_control::default()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kvm_takes_the_request_once_there_is_a_timer() {
        let Ok(kvm) = kvm_ioctls::Kvm::new() else {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "this test needs /dev/kvm");
            return eprintln!("skipped: it needs /dev/kvm");
        };
        let vm = crate::x86_64::kvm::create_vm(&kvm).unwrap();
        vm.create_irq_chip().unwrap();
        assert_eq!(stop_reinjecting(&vm).unwrap_err().raw_os_error(), Some(libc::ENXIO));
        vm.create_pit2(Default::default()).unwrap();
        stop_reinjecting(&vm).unwrap();
    }
}
