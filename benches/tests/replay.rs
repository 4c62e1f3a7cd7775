//! A replay's spot checks against a device that is slightly wrong, and its cache of prefixes.

use std::sync::atomic::{AtomicUsize, Ordering};

use heedful::{
    Cpu, DType, Error, Mask, Runtime, Spec,
    hal::cpu::Executor,
    model::{Layer, Model},
};
use heedful_benches::{
    replay::{self, Options},
    trace::Request,
};

/// One thread, which loses one block of work in every `period`.
struct Forgetful {
    period: usize,
    blocks: AtomicUsize,
}

impl Executor for Forgetful {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, _: usize, worker: &(dyn Fn() + Sync)) {
        worker();
    }

    fn run_block(&self, block: &mut dyn FnMut()) {
        if !(self.blocks.fetch_add(1, Ordering::Relaxed) + 1).is_multiple_of(self.period) {
            block();
        }
    }
}

#[test]
fn a_device_that_loses_work_fails_the_spot_checks() {
    let requests = Vec::from_iter(replay::builtin_trace().take(4));
    let model = replay::builtin_model().unwrap().with_layer_count(1).unwrap();
    let serve = |period| {
        let executor = Forgetful { period, blocks: AtomicUsize::new(0) };
        let device = Cpu::builder().executor(executor).build().unwrap();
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
        let mut requests =
            Vec::from_iter((0..40).map(|_| Request::new(rng.usize(..40), rng.usize(..4))));
        for Request { prompt_tokens, block_ids, .. } in &mut requests {
            block_ids.resize_with(*prompt_tokens / block_tokens, || rng.u64(..2));
        }
        let mut options = Options {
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
