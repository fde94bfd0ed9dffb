import { JupyterFrontEnd } from '@jupyterlab/application';
import {
  Button,
  HTMLSelect,
  ReactWidget,
  UseSignal
} from '@jupyterlab/ui-components';
import React from 'react';

import { IStatus } from './api';
import { Command } from './commands';
import { dtfIcon } from './icon';
import { Model } from './model';
import { NodeRow } from './nodes';

interface IProps {
  model: Model;
  commands: JupyterFrontEnd['commands'];
}

function Action(
  props: IProps & { command: Command; text: string; primary?: boolean }
): JSX.Element {
  const kind = props.primary ? 'jp-mod-accept' : 'dtf-plain';
  return (
    <Button
      className={`jp-mod-styled ${kind}`}
      disabled={!props.commands.isEnabled(props.command)}
      onClick={() => void props.commands.execute(props.command)}
    >
      {props.text}
    </Button>
  );
}

function Count(props: { model: Model; job: 'ps' | 'worker' }): JSX.Element {
  const { model, job } = props;
  return (
    <label>
      {job}
      <input
        className="jp-mod-styled"
        type="number"
        min={0}
        value={model.counts[job]}
        disabled={model.active}
        onChange={event => model.setCount(job, Number(event.target.value))}
      />
    </label>
  );
}

function Activity({ status }: { status: IStatus }): JSX.Element {
  const rate = Math.round(status.rows_per_second ?? 0);
  return (
    <section>
      <div className="dtf-rate">
        {rate.toLocaleString('en')} <span className="dtf-muted">rows/s</span>
      </div>
      {!!status.job?.epochs && (
        <progress aria-label="Job progress" value={status.job.progress} />
      )}
      {status.job && <div className="dtf-job">{status.job.text}</div>}
      <div className="dtf-verdict" data-kind={status.verdict?.kind}>
        {status.verdict?.text}
      </div>
    </section>
  );
}

function Controls(props: IProps): JSX.Element {
  const { model } = props;
  return (
    <section>
      <HTMLSelect
        aria-label="Dask cluster"
        value={model.cluster?.id}
        onChange={event => model.choose(event.target.value)}
        options={model.clusters.map(cluster => ({
          value: cluster.id,
          label: cluster.address + (cluster.owned ? ' (local)' : '')
        }))}
      />
      <div className="dtf-row">
        <Count model={model} job="ps" />
        <Count model={model} job="worker" />
      </div>
      <div className="dtf-row">
        <Action {...props} command={Command.start} text="Start" primary />
        <Action {...props} command={Command.restart} text="Restart" />
        <Action {...props} command={Command.stop} text="Stop" />
      </div>
      <div className="dtf-row">
        <Action {...props} command={Command.dashboard} text="Dashboard" />
        <Action {...props} command={Command.connect} text="Insert cell" />
        <Action {...props} command={Command.cancel} text="Cancel job" />
      </div>
      {model.cluster?.owned && !model.active && (
        <div className="dtf-row">
          <Action {...props} command={Command.closeLocal} text="Close Dask" />
        </div>
      )}
    </section>
  );
}

function Body(props: IProps): JSX.Element {
  const { model } = props;
  const problem = model.offline || model.error || model.status?.error;
  return (
    <>
      <header>
        <h2>TensorFlow</h2>
        <span className="dtf-state dtf-muted" role="status">
          {model.pending || model.status?.state}
        </span>
      </header>
      {model.cluster ? (
        <Controls {...props} />
      ) : (
        <section>
          <p>
            No Dask cluster yet. Run <code>%dtf start</code> in a notebook, or
            start one here.
          </p>
          <Action
            {...props}
            command={Command.startLocal}
            text="New local Dask cluster"
            primary
          />
        </section>
      )}
      {problem && (
        <section className="dtf-error" role="alert">
          {problem}
        </section>
      )}
      {model.status && model.active && (
        <>
          <Activity status={model.status} />
          <ul>
            {model.status.nodes.map(node => (
              <NodeRow key={node.name} node={node} model={model} />
            ))}
          </ul>
        </>
      )}
    </>
  );
}

export class Sidebar extends ReactWidget {
  constructor(private readonly _props: IProps) {
    super();
    this.id = 'dtf-sidebar';
    this.title.icon = dtfIcon;
    this.title.caption = 'TensorFlow on Dask';
    this.addClass('dtf-sidebar');
    _props.model.visible = () => this.isVisible;
  }

  protected onAfterShow(): void {
    void this._props.model.refresh();
  }

  render(): JSX.Element {
    return (
      <UseSignal signal={this._props.model.changed}>
        {() => <Body {...this._props} />}
      </UseSignal>
    );
  }
}
