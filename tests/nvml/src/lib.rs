//! Stands in for `libnvidia-ml.so.1`. Each call reads the GPUs afresh from a file, which a test changes:
//!
//! `[{"uuid": "GPU-a", "percent": 80, "watts": 100, "mig": false, "hangs": false, "processes": [{"pid": 7, "bytes": 9, "percent": 40}]}]`
//!
//! The types, the error codes and each function's signature are those of the bindings generated from NVIDIA's header.

use std::{
    ffi::{c_char, c_uint, c_ulonglong},
    time::{Duration, SystemTime},
};

use nvml_wrapper_sys::bindings::{
    nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED as NO_DRIVER,
    nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE as TOO_SMALL, nvmlReturn_enum_NVML_ERROR_NOT_FOUND as NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED, nvmlReturn_enum_NVML_SUCCESS as SUCCESS, *,
};
use serde_json::Value;

fn gpus() -> Option<Vec<Value>> {
    serde_json::from_slice(&std::fs::read("/run/mock-gpus.json").ok()?).ok()
}

/// A handle is the device's index, plus one.
fn gpu(device: nvmlDevice_t) -> Value {
    let gpu = gpus().and_then(|gpus| gpus.get(device as usize - 1).cloned()).unwrap_or_default();
    if gpu["hangs"] == true {
        std::thread::sleep(Duration::MAX);
    }
    gpu
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

fn processes(gpu: &Value) -> impl Iterator<Item = &Value> {
    gpu["processes"].as_array().into_iter().flatten()
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn give<T>(to: *mut T, value: T) -> nvmlReturn_t {
    // SAFETY: as the header demands, the caller has passed room for the value.
    unsafe { to.write(value) };
    SUCCESS
}

/// `count` comes with the room in the list, and leaves with the number of items.
fn give_list<T>(to: *mut T, count: *mut c_uint, items: Vec<T>) -> nvmlReturn_t {
    // SAFETY: as the header demands, `count` is valid.
    if unsafe { count.replace(items.len() as c_uint) } < items.len() as c_uint {
        return TOO_SMALL;
    }
    items.into_iter().enumerate().for_each(|(index, item)| _ = give(to.wrapping_add(index), item));
    SUCCESS
}

macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name($($argument: $type),*) -> nvmlReturn_t $body
        )*

        /// This compiles only if each function has the signature that the header gives it.
        const _: fn(&mut NvmlLib) = |library| { $(library.$name = Ok($name);)* };
    };
}

exports! {
    fn nvmlInit_v2() {
        gpus().map_or(NO_DRIVER, |_| SUCCESS)
    }

    fn nvmlShutdown() {
        SUCCESS
    }

    fn nvmlDeviceGetCount_v2(count: *mut c_uint) {
        gpus().map_or(NO_DRIVER, |gpus| give(count, gpus.len() as c_uint))
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, device: *mut nvmlDevice_t) {
        give(device, (index as usize + 1) as nvmlDevice_t)
    }

    fn nvmlDeviceGetUUID(device: nvmlDevice_t, uuid: *mut c_char, length: c_uint) {
        let text = gpu(device)["uuid"].as_str().unwrap_or_default().bytes().chain([0]).map(|byte| byte as c_char).collect();
        give_list(uuid, &mut { length }, text)
    }

    fn nvmlDeviceGetPciInfo_v3(device: nvmlDevice_t, pci: *mut nvmlPciInfo_t) {
        // SAFETY: it is plain integers.
        give(pci, nvmlPciInfo_t { bus: 0x3a + device as c_uint, ..unsafe { std::mem::zeroed() } })
    }

    fn nvmlDeviceGetMigMode(device: nvmlDevice_t, current: *mut c_uint, pending: *mut c_uint) {
        gpu(device)["mig"].as_bool().map_or(NOT_SUPPORTED, |is_on| give(current, is_on.into()) | give(pending, is_on.into()))
    }

    fn nvmlDeviceGetUtilizationRates(device: nvmlDevice_t, rates: *mut nvmlUtilization_t) {
        match gpu(device) {
            gpu if gpu["mig"] == true => NOT_SUPPORTED,
            gpu => give(rates, nvmlUtilization_t { gpu: number(&gpu["percent"]) as c_uint, memory: 0 }),
        }
    }

    fn nvmlDeviceGetTotalEnergyConsumption(device: nvmlDevice_t, millijoules: *mut c_ulonglong) {
        gpu(device)["watts"].as_u64().map_or(NOT_SUPPORTED, |watts| give(millijoules, watts * now().as_millis() as u64))
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(device: nvmlDevice_t, count: *mut c_uint, list: *mut nvmlProcessInfo_t) {
        let describe = |process: &Value| nvmlProcessInfo_t {
            pid: number(&process["pid"]) as c_uint,
            usedGpuMemory: number(&process["bytes"]),
            gpuInstanceId: c_uint::MAX,
            computeInstanceId: c_uint::MAX,
        };
        give_list(list, count, processes(&gpu(device)).map(describe).collect())
    }

    fn nvmlDeviceGetProcessUtilization(
        device: nvmlDevice_t,
        list: *mut nvmlProcessUtilizationSample_t,
        count: *mut c_uint,
        _since: c_ulonglong
    ) {
        let sample = |process: &Value| nvmlProcessUtilizationSample_t {
            pid: number(&process["pid"]) as c_uint,
            timeStamp: now().as_micros() as u64,
            smUtil: number(&process["percent"]) as c_uint,
            memUtil: 0,
            encUtil: 0,
            decUtil: 0,
        };
        let gpu = gpu(device);
        let samples: Vec<_> = processes(&gpu).map(sample).filter(|sample| sample.smUtil > 0).collect();
        match samples.is_empty() {
            _ if gpu["mig"] == true => NOT_SUPPORTED,
            true => NOT_FOUND,
            false => give_list(list, count, samples),
        }
    }
}
