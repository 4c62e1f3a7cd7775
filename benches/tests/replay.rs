//! A replay's spot checks against a device that is slightly wrong, and its cache of prefixes.

use std::sync::atomic::{AtomicUsize, Ordering};

use heedful::{
    Cpu, DType, Device, Error, Mask, Runtime, Spec,
    hal::{DeviceError, DeviceInfo, Launch, View, ViewMut},
    model::{Layer, Model},
};
use heedful_benches::{
    replay::{self, Options},
    trace::Request,
};

/// The CPU, except that it loses one launch in every `period`.
struct Forgetful {
    cpu: Cpu,
    period: usize,
    launches: AtomicUsize,
}

impl Device for Forgetful {
    type Source = <Cpu as Device>::Source;
    type Program = <Cpu as Device>::Program;
    type Memory = [u8];
    type Buffer = <Cpu as Device>::Buffer;
    type Limits = <Cpu as Device>::Limits;

    fn info(&self) -> &DeviceInfo {
        self.cpu.info()
    }

    fn limits(&self) -> &Self::Limits {
        self.cpu.limits()
    }

    fn alloc(&self, bytes: usize) -> Result<Self::Buffer, DeviceError> {
        self.cpu.alloc(bytes)
    }

    fn write(&self, target: ViewMut<'_>, data: &[u8]) -> Result<(), DeviceError> {
        self.cpu.write(target, data)
    }

    fn read(&self, source: View<'_>, data: &mut [u8]) -> Result<(), DeviceError> {
        self.cpu.read(source, data)
    }

    fn compile(&self, source: &Self::Source) -> Result<Self::Program, DeviceError> {
        self.cpu.compile(source)
    }

    unsafe fn launch(
        &self,
        program: &Self::Program,
        launch: Launch<'_, '_, [u8]>,
    ) -> Result<(), DeviceError> {
        if (self.launches.fetch_add(1, Ordering::Relaxed) + 1).is_multiple_of(self.period) {
            return Ok(());
        }
        // SAFETY: the caller has made the same promises to this device.
        unsafe { self.cpu.launch(program, launch) }
    }

    fn sync(&self) -> Result<(), DeviceError> {
        self.cpu.sync()
    }
}

#[test]
fn a_device_that_loses_launches_fails_the_spot_checks() {
    let requests = Vec::from_iter(replay::builtin_trace().take(4));
    let model = replay::builtin_model().unwrap().with_layer_count(1).unwrap();
    let serve = |period| {
        let device = Forgetful { cpu: Cpu::new().unwrap(), period, launches: AtomicUsize::new(0) };
        let options = Options { self_check: false, ..Options::default() };
        replay::run(&Runtime::new(device), &model, &requests, &options, |_| ())
    };
    assert!(serve(usize::MAX).unwrap().spot_checks > 0);
    assert!(matches!(serve(7), Err(Error::SelfCheck(_))));
}

/// The spot checks make each key afresh, so they fail if a request resumes from a wrong page
/// or state.
#[test]
fn cached_prefixes_stay_right_and_within_the_cache_whatever_is_evicted() {
    let layer = |mask| Layer::new(Spec::new(2, 1, 8, DType::F32), mask);
    let windowed = Model::new([Mask::causal(), Mask::sliding_window(5)].map(layer)).unwrap();
    let hybrid = Model::from_json(
        r#"{"model_type": "kimi_linear", "num_hidden_layers": 5, "num_attention_heads": 1,
        "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 8,
        "linear_attn_config": {"num_heads": 2, "head_dim": 4, "full_attn_layers": [2, 5]}}"#,
    )
    .unwrap();
    let (runtime, mut rng) = (Runtime::cpu().unwrap(), fastrand::Rng::with_seed(0));
    let sizes = [(8, 4), (6, 4), (3, 8), (8, 1)];
    for (model, (block_tokens, page_size)) in
        sizes.into_iter().flat_map(|it| [(&windowed, it), (&hybrid, it)])
    {
        let requests =
            Vec::from_iter((0..40).map(|_| Request::new(rng.usize(..40), rng.usize(..4))));
        let ids = |request: &Request| {
            (0..request.prompt_tokens / block_tokens).map(|_| rng.u64(..2)).collect()
        };
        let mut options = Options {
            block_ids: requests.iter().map(ids).collect(),
            block_tokens,
            page_size,
            max_batch_tokens: 19,
            self_check: false,
            ..Options::default()
        };

        let cached = [48, 96, 4000].map(|keys| {
            options.pages = Some(keys / page_size);
            let report = replay::run(&runtime, model, &requests, &options, |_| ()).unwrap();
            assert!(report.peak_pages.iter().all(|&pages| pages <= keys / page_size));
            let prompt_tokens: u64 =
                requests.iter().map(|request| request.prompt_tokens as u64).sum();
            assert_eq!(report.prompt_tokens, prompt_tokens);
            report.cached_prompt_tokens
        });
        assert!(cached[0] < cached[2] && cached.is_sorted(), "{cached:?}");
    }
}
