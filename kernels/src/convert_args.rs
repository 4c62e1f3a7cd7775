//! The same arguments in another type of memory, for a device that stands in front of another.
//!
//! Each struct is built with no `..`, so a new field does not compile until it is passed on.

use heedful_hal::{DeviceError, Memory, View, ViewMut};

use crate::{AppendArgs, AppendScales, AttendArgs, MergeArgs, Operand};

type Result<T> = std::result::Result<T, DeviceError>;

/// Memory that stands for memory of type `M`.
pub trait Wraps<M: Memory + ?Sized>: Memory {
    /// The same bytes, to read.
    fn inner_view(view: View<'_, Self>) -> Result<View<'_, M>>;

    /// The same bytes, to write.
    fn inner_view_mut(view: ViewMut<'_, Self>) -> Result<ViewMut<'_, M>>;

    /// The same arguments of attention.
    fn inner_attend(args: AttendArgs<'_, Self>) -> Result<AttendArgs<'_, M>> {
        Ok(AttendArgs {
            batch: args.batch,
            q: input(args.q)?,
            k: input(args.k)?,
            v: input(args.v)?,
            out: output(args.out)?,
            lse: args.lse.map(output).transpose()?,
            scale: args.scale,
            v_scale: args.v_scale,
            softcap: args.softcap,
            sinks: args.sinks.map(Self::inner_view).transpose()?,
            alibi_slopes: args.alibi_slopes.map(Self::inner_view).transpose()?,
            mask: args.mask.map(input).transpose()?,
            bias: args.bias.map(input).transpose()?,
            key_indices: args.key_indices.map(input).transpose()?,
            k_scales: args.k_scales.map(input).transpose()?,
            v_scales: args.v_scales.map(input).transpose()?,
        })
    }

    /// The same arguments of an append.
    fn inner_append(args: AppendArgs<'_, Self>) -> Result<AppendArgs<'_, M>> {
        let scales = args.scales.map(|scales| match scales {
            AppendScales::Given(scales) => input(scales).map(AppendScales::Given),
            AppendScales::Computed(scales) => output(scales).map(AppendScales::Computed),
        });
        Ok(AppendArgs {
            new: input(args.new)?,
            cache: output(args.cache)?,
            slots: Self::inner_view(args.slots)?,
            scale: args.scale,
            scales: scales.transpose()?,
        })
    }

    /// The same arguments of a merge.
    fn inner_merge(args: MergeArgs<'_, Self>) -> Result<MergeArgs<'_, M>> {
        Ok(MergeArgs {
            outs: input(args.outs)?,
            lses: input(args.lses)?,
            out: output(args.out)?,
            lse: args.lse.map(output).transpose()?,
        })
    }
}

pub fn input<W: Wraps<M> + ?Sized, M: Memory + ?Sized>(
    Operand { view, shape, strides }: Operand<View<'_, W>>,
) -> Result<Operand<View<'_, M>>> {
    Ok(Operand { view: W::inner_view(view)?, shape, strides })
}

pub fn output<W: Wraps<M> + ?Sized, M: Memory + ?Sized>(
    Operand { view, shape, strides }: Operand<ViewMut<'_, W>>,
) -> Result<Operand<ViewMut<'_, M>>> {
    Ok(Operand { view: W::inner_view_mut(view)?, shape, strides })
}
