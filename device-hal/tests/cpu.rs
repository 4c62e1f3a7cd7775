//! The CPU device runs a vector add, which shows that this layer knows nothing of attention.

use heedful_hal::{
    Device, DeviceError, Launch, View, ViewMut,
    cpu::{AmbientRayon, Block, Cpu, CpuSource},
};

/// Block `i` adds element `i` of both inputs and the parameter.
unsafe fn add(block: Block<'_>) {
    let i = (block.index[0] + 5 * block.index[1] + 20 * block.index[2]) as usize;
    let element = |input: usize| bytemuck::cast_slice::<u8, f32>(block.inputs[input].bytes())[i];
    let sum = element(0) + element(1) + bytemuck::pod_read_unaligned::<f32>(block.params);
    // SAFETY: the output is as long as the inputs, and no other block writes element `i`.
    unsafe { block.outputs[0].as_ptr().cast::<f32>().add(i).write(sum) };
}

#[test]
fn every_block_of_a_grid_runs_once_on_any_executor() {
    let builder = Cpu::builder;
    for cpu in [builder().threads(1), builder().threads(5), builder().executor(AmbientRayon)] {
        let cpu = cpu.build().unwrap();
        let values: Vec<f32> = (0..60).map(|i| i as f32).collect();
        let [mut input, mut output] = [(); 2].map(|()| cpu.alloc(240).unwrap());
        cpu.write(ViewMut::new(&mut input), bytemuck::cast_slice(&values)).unwrap();

        let program = cpu.compile(&CpuSource::new(add, 0)).unwrap();
        let (inputs, mut outputs) = ([View::new(&*input); 2], [ViewMut::new(&mut *output)]);
        // SAFETY: the grid has as many blocks as each buffer has elements.
        unsafe { cpu.launch(&program, Launch::new([5, 4, 3], &inputs, &mut outputs, &0.5f32)) }
            .unwrap();

        let mut sums = vec![0f32; 60];
        cpu.read(View::new(&output), bytemuck::cast_slice_mut(&mut sums)).unwrap();
        assert_eq!(sums, values.iter().map(|x| 2.0 * x + 0.5).collect::<Vec<_>>());
    }
}

#[test]
fn bad_requests_are_errors() {
    let cpu = Cpu::new().unwrap();
    assert_eq!(cpu.alloc(usize::MAX).unwrap_err(), DeviceError::OutOfMemory { bytes: usize::MAX });
    let mut buffer = cpu.alloc(8).unwrap();
    assert!(View::new(&*buffer).slice(4..9).is_err());
    assert!(cpu.write(ViewMut::new(&mut buffer), &[0; 9]).is_err());
    let error = Cpu::builder().threads(0).build().unwrap_err();
    assert_eq!(error.to_string(), "threads is 0, but must be from 1 to 1024");
}
