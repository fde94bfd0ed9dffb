import React from 'react';

import { INode } from './api';
import { Model } from './model';

export function compact(value: number): string {
  return new Intl.NumberFormat('en', { notation: 'compact' }).format(value);
}

export function size(bytes: number): string {
  const mebibytes = bytes / 2 ** 20;
  return mebibytes < 1024
    ? `${Math.ceil(mebibytes)} MiB`
    : `${(mebibytes / 1024).toFixed(1)} GiB`;
}

function Sparkline(props: { values: number[]; text: string }): JSX.Element {
  const top = Math.max(...props.values, 1);
  const step = 100 / Math.max(props.values.length - 1, 1);
  const points = props.values
    .map((value, place) => `${place * step},${19 - (17 * value) / top}`)
    .join(' ');
  return (
    <div className="dtf-spark">
      <svg viewBox="0 0 100 20" preserveAspectRatio="none" aria-hidden="true">
        <polygon points={`0,20 ${points} 100,20`} />
        <polyline points={points} />
      </svg>
      <span>{props.text}</span>
    </div>
  );
}

/** A reversed column stays scrolled to its end, where the newest lines are. */
function Log({ lines }: { lines: string[] }): JSX.Element {
  return (
    <div className="dtf-log" tabIndex={0}>
      <pre>{lines.join('\n') || 'Nothing printed yet.'}</pre>
    </div>
  );
}

export function NodeRow(props: { node: INode; model: Model }): JSX.Element {
  const { node, model } = props;
  const logs = model.logs?.node === node.name ? model.logs.lines : null;
  const restarts = node.restarts ? ` · restarted ${node.restarts}×` : '';
  return (
    <li className="dtf-node" data-node={node.name}>
      <button
        className="dtf-node-title"
        aria-expanded={logs !== null}
        title={`${node.host}:${node.port}. Show or hide its log.`}
        onClick={() => model.toggleLogs(node.name)}
      >
        <span className="dtf-dot" data-state={node.label} />
        <b>{node.name}</b>
        <span className="dtf-muted">
          {node.label} · {size(node.memory)}
          {restarts}
        </span>
      </button>
      {node.run && <div className="dtf-muted dtf-job">{node.run}</div>}
      {node.lookups_per_second > 0 && (
        <div className="dtf-muted dtf-job">
          {compact(node.lookups_per_second)} lookups/s
        </div>
      )}
      {node.job === 'worker' && (
        <div className="dtf-sparks">
          <Sparkline
            values={node.rate_history}
            text={`${compact(node.rows_per_second)} rows/s`}
          />
          <Sparkline
            values={node.depth_history}
            text={`${compact(node.queue_depth)} queued`}
          />
        </div>
      )}
      {node.error && (
        <div className="dtf-error">{node.error.split('\n')[0]}</div>
      )}
      {logs && <Log lines={logs} />}
    </li>
  );
}
